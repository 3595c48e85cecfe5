#include "core/printable.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <nlohmann/json.hpp>

#include "core/job_failure.h"
#include "core/log.h"

namespace ferrule {
namespace {

TEST(Printable, SpellsOutWhatCouldSteerATerminal) {
  EXPECT_EQ(printable("Grüße\t世界 🌍\n"), "Grüße\t世界 🌍\n");
  EXPECT_EQ(printable("\x1b[2J\r\x7f"), R"(\x1b[2J\x0d\x7f)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\xc2\x9b)");  // the escape and its bracket as one character
  EXPECT_EQ(printable("caf\xe9 \xc0\x9b \xed\xa0\x80"), R"(caf\xe9 \xc0\x9b \xed\xa0\x80)");
}

TEST(Printable, ALongMessageKeepsItsPlaceAndItsCure) {
  std::string words;
  for (int i = 0; i < 100'000; ++i) words += "é ";
  for (const std::string& middle : {std::string(1'000'000, '\x1b'), words}) {
    const std::string shown = printable_message("a.jsonl line 3: '" + middle + "' is no role; use user");
    EXPECT_LE(shown.size(), 1600);
    EXPECT_TRUE(shown.starts_with("a.jsonl line 3: '") && shown.ends_with("' is no role; use user"));
  }
  EXPECT_LE(printable_message(std::string(1'000'000, '\n')).size(), 8000);
}

TEST(Printable, AnyBytesBecomeUtf8WithoutControls) {
  EXPECT_TRUE(rc::check([](const std::string& piece) {
    std::string text;
    for (int copies = *rc::gen::inRange(1, 200); copies > 0; --copies) text += piece;
    const std::string shown = printable_message(text);
    RC_ASSERT(!nlohmann::json(shown).dump().empty());  // which throws unless it is UTF-8
    RC_ASSERT(
        std::ranges::none_of(shown, [](unsigned char byte) { return byte < ' ' && byte != '\n' && byte != '\t'; }));
    RC_ASSERT(printable_message(shown) == shown);
  }));
}

TEST(Printable, ErrorsAndNoticesGoThroughIt) {
  EXPECT_EQ(JobFailure::of(InputError("a\x1b")).message, R"(a\x1b)");
  std::string said;
  const LogSink before = set_log_sink([&](const std::string& line) { said = line; });
  notice("b\x1b");
  set_log_sink(before);
  EXPECT_EQ(said, R"(b\x1b)");
}

}  // namespace
}  // namespace ferrule
