#include "train/rewards.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include <nlohmann/json.hpp>

#include "core/files.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"
#include "text/bpe_trainer.h"

namespace ferrule {
namespace {

class Judge {
 public:
  Judge() { BpeTrainer().write(folder_.path(), 0); }

  double operator()(const std::string& kind, const std::string& answer, const Json& fields = Json::object()) const {
    const Record record{.json = json_text(fields)};
    const Sample sample{&record, Tokenizer::load(folder_.path()).encode(answer, false)};
    return Rewards({{kind}}, std::make_shared<Tokenizer>(Tokenizer::load(folder_.path()))).of({&sample, 1}).front();
  }

  std::string schema(const std::string& text) const {
    write_file(folder_.path() / "schema.json", text);
    return "json-schema:" + (folder_.path() / "schema.json").string();
  }

 private:
  testing::ScratchFolder folder_;
};

TEST(Rewards, NumbersAreReadAsPeopleWriteThem) {
  const Judge judge;
  for (const auto& [answer, number] : std::vector<std::pair<std::string, double>>{{"So 3 + 4 = 7.", 7},
                                                                                  {"$1,250.50 in all", 1250.5},
                                                                                  {"It is -3", -3},
                                                                                  {"10-4", 4},
                                                                                  {"1,2,3", 3},
                                                                                  {"about .5", 0.5}}) {
    EXPECT_EQ(judge("number", answer, {{"answer", number}}), 1) << answer;
    EXPECT_EQ(judge("number", answer, {{"answer", number + 1}}), 0) << answer;
  }
  EXPECT_EQ(judge("number", "none", {{"answer", 0}}), 0);
  EXPECT_EQ(judge("number", "18.0", {{"solution", "9 * 2 = 18\n#### 18"}}), 1);
}

RC_GTEST_PROP(Rewards, AnyWholeNumberIsFoundAtTheEnd, (int32_t number)) {
  static const Judge judge;
  const auto before = *rc::gen::container<std::string>(rc::gen::inRange<char>(' ', '~'));
  RC_ASSERT(judge("number", format_text("{} {}.", before, number), {{"answer", number}}) == 1);
}

TEST(Rewards, SchemasAreCheckedWhateverTheOrderAndSpacing) {
  const Judge judge;
  const std::string kind =
      judge.schema(R"({"type": "object", "required": ["name", "nights"], "additionalProperties": false,
      "$defs": {"day": {"type": "string", "pattern": "^\\d{4}$"}},
      "properties": {"name": {"type": "string", "minLength": 2}, "nights": {"type": "integer", "minimum": 1},
                     "days": {"type": "array", "items": {"$ref": "#/$defs/day"}, "maxItems": 2},
                     "room": {"anyOf": [{"enum": ["single", 2]}, {"type": "null"}]}}})");
  for (const char* valid :
       {R"({"name": "Al", "nights": 1})", "\n{ \"nights\":2.0,\n\n   \"name\":\"éé\", \"room\":null}\n",
        R"(<think>{</think> {"room": 2, "days": ["2027"], "name": "Al", "nights": 9})"}) {
    EXPECT_EQ(judge(kind, valid), 1) << valid;
  }
  for (const char* invalid :
       {"", "[]", R"({"name": "Al"})", R"({"name": "é", "nights": 1})", R"({"name": "Al", "nights": 0})",
        R"({"name": "Al", "nights": 1.5})", R"({"name": "Al", "nights": 1, "pets": 1})",
        R"({"name": "Al", "nights": 1} ok)", R"({"name": "Al", "nights": 1, "days": ["27"]})",
        R"({"name": "Al", "nights": 1, "room": "double"})",
        R"({"name": "Al", "nights": 1, "days": ["2027", "2027", "2027"]})"}) {
    EXPECT_EQ(judge(kind, invalid), 0) << invalid;
  }
  const std::string either = judge.schema(R"({"type": "object", "oneOf": [{"properties": {"a": {}}, "required": ["a"]},
                                                                          {"properties": {"b": {}}, "required": ["b"]}]})");
  EXPECT_EQ(judge(either, R"({"b": 2})"), 1);
  EXPECT_EQ(judge(either, R"({"a": 1, "b": 2})"), 0);
  const std::string unknown = judge.schema(R"({"items": {"not": {"type": "null"}}})");
  EXPECT_ERROR(judge(unknown, "1"), InputError, "not");
}

}  // namespace
}  // namespace ferrule
