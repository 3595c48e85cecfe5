#include "settings/table.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include "core/error.h"
#include "settings/command_line.h"
#include "support/expect_error.h"

namespace ferrule::settings {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;

class Settings : public ::testing::Test {
 protected:
  Settings() {
    table.number("--learning-rate", rate, {0, 1}, "The rate");
    table.integer("--max-steps", steps, {1}, "Steps");
    table.toggle("--no-shuffle", shuffle, "In order", false).needs("--dataset");
    table.repeated("-d,--dataset", "FILE", files, "Data").naming(Path::Data).only_for({"train"});
    table.list("--target-modules", "NAME", modules, "Modules");
    table.peers({{{"--optimizer"}, Takes::Value, PeerFlag::Answer::Refusal, "it is AdamW", {"adamw"}}});
  }
  std::optional<std::string> parse(const std::vector<std::string>& words) { return parse_flags(table, words, "test"); }

  double rate = 0.25;
  int64_t steps = 0;
  bool shuffle = true;
  std::vector<std::string> files, modules;
  Table table;
};

TEST_F(Settings, HelpShowsTheDefaultsThatTheFieldsHave) {
  const std::string help = parse({"--help"}).value();
  EXPECT_THAT(help, HasSubstr("The rate (0.25)"));
  EXPECT_THAT(help, Not(HasSubstr("Steps (0)")));  // which is no value that it takes
  EXPECT_THAT(help, Not(HasSubstr("--optimizer")));
}

TEST_F(Settings, OnlyAListIsCutAtCommas) {
  parse({"-d", "a,b.csv", "--dataset=c", "--target-modules", "q, k", "v", "--max-steps=1", "--max-steps=2e3"});
  EXPECT_THAT(table.at("-d").paths(), ElementsAre("a,b.csv", "c"));
  EXPECT_THAT(modules, ElementsAre("q", "k", "v"));
  EXPECT_EQ(table.at("--max-steps").get(), Value(int64_t{2000}));
  EXPECT_EQ(table.at("--max-steps").key(), "max_steps");
}

TEST_F(Settings, ASwitchThatIsSetToFalseIsNotGiven) {
  parse({"--no-shuffle=false"});
  EXPECT_TRUE(shuffle);
  EXPECT_FALSE(table.given("--no-shuffle"));
  EXPECT_EQ(table.at("--no-shuffle").origin, Setting::Origin::CommandLine);
  table.check();
}

TEST_F(Settings, ARefusalNamesTheFlag) {
  EXPECT_ERROR(parse({"--learning-rate=2"}), InputError, "--learning-rate 2: it must be at most 1");
  EXPECT_ERROR(parse({"--optimizer=sgd"}), InputError, "--optimizer sgd: not supported: it is AdamW");
  parse({"--optimizer=adamw", "--no-shuffle"});
  EXPECT_ERROR(table.check(), InputError, "--no-shuffle needs --dataset");
  parse({"-d", "a"});
  EXPECT_ERROR(table.check("tool", "show"), InputError, "tool show takes no --dataset");
  table.check("tool", "train");
}

TEST(Values, ANumberComesBackFromItsTextOrIsOutOfRange) {
  EXPECT_TRUE(rc::check([](double number) {
    const std::string text = format_text("{}", number);
    if (number >= -5 && number <= 1e9) {
      RC_ASSERT(parse_number(text, {-5, 1e9}) == number);
    } else {
      RC_ASSERT_THROWS_AS(parse_number(text, {-5, 1e9}), InputError);
    }
  }));
  EXPECT_EQ(parse_duration("1.5h"), 5400);
}

}  // namespace
}  // namespace ferrule::settings
