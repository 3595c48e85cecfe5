#include <rapidcheck.h>

#include "core/log.h"
#include "data/dataset_fixture.h"

namespace ferrule {
namespace {

using ::testing::HasSubstr;
using Cases = std::initializer_list<std::pair<const char*, const char*>>;

class Layouts : public testing::DatasetTest {
 protected:
  Layouts() { use_template(); }

  void expect_all(Cases cases) const {
    for (const auto& [record, expected] : cases) EXPECT_EQ(shown(record), expected) << record;
  }

  void expect_refused(Cases cases) const {
    for (const auto& [record, message] : cases) EXPECT_ERROR(load(record), InputError, message);
  }

  std::string report(std::string_view records) const {
    std::string lines;
    const Dataset dataset = load(records);
    LogSink before = set_log_sink([&](const std::string& line) { lines += line + '\n'; });
    dataset.survey.report("data");
    set_log_sink(std::move(before));
    return lines;
  }
};

TEST_F(Layouts, KeepEveryFieldThatCarriesMeaning) {
  constexpr const char* kPlain = "<s>u:Q<end>\na:[A<end>]";
  constexpr const char* kWithInput = "<s>u:Q\n\nI<end>\na:[A<end>]";
  constexpr const char* kTwoRounds = "<s>u:P<end>\na:[B<end>]\nu:Q<end>\na:[A<end>]";
  expect_all({
      {R"({"Question": "Q", " ANSWER": "A"})", kPlain},
      {R"({"query": "Q", "response": "A"})", kPlain},
      {R"({"input": "Q", "output": "A"})", kPlain},
      {R"({"text": "Q", "output": "A"})", kPlain},
      {R"({"problem": "Q", "answer": "7", "solution": "A"})", kPlain},
      {R"({"instruction": "Q", "output": "A", "text": "### Q ### A"})", kPlain},
      {R"({"instruction": "Q", "Input": "I", "output": "A"})", kWithInput},
      {R"({"instruction": "Q", "context": "I", "response": "A"})", kWithInput},
      {R"({"instruction": "Q", "text": "I", "output": "A"})", kWithInput},
      {R"({"instruction": "Q", "question": "I", "answer": "A"})", kWithInput},
      {R"({"question": "Q", "context": ["I"], "answer": "A"})", kWithInput},
      {R"({"prompt": "Q", "input": "I", "completion": "A"})", kWithInput},
      {R"({"system_prompt": "S", "question": "Q", "response": "A"})", "<s>s:S<end>\nu:Q<end>\na:[A<end>]"},
      {R"({"instruction": "Q", "output": "A", "history": [["P", "B"]]})", kTwoRounds},
      {R"({"instruction": "Q", "output": "A", "history": "[[\"P\", \"B\"]]"})", kTwoRounds},
      {R"({"instruction": "Q", "output": "A", "history": []})", kPlain},
      {R"({"instruction": "Q", "output": "A", "history": [{"Human": "P", "assistant": "B"}]})", kTwoRounds},
      {R"({"conversation": [{"system": "", "input": "P", "output": "B"}, {"input": "Q", "output": "A"}]})", kTwoRounds},
      {R"({"history": [["P", "B"]], "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]})",
       kTwoRounds},
      {R"({"instruction": "Fix", "text": "Fix teh", "output": "Fix the"})",
       "<s>u:Fix\n\nFix teh<end>\na:[Fix the<end>]"},
      {R"({"text": "I feel good", "output": "good"})", "<s>u:I feel good<end>\na:[good<end>]"},
      {R"({"text": "Q: Q A: A</s>", "output": "A"})", "<s>[Q: Q A: A</s>]"},
      {R"({"instruction": "Q", "output": "A", "messages": [{"role": "user", "content": "P"}, {"role": "assistant", "content": "B"}]})",
       kTwoRounds},
      {R"({"instruction": "P", "response": "B", "conversations": [{"from": "human", "value": "P"}, {"from": "gpt", "value": "B"},)"
       R"( {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]})",
       kTwoRounds},
      {R"({"instruction": "Q", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]})",
       kPlain},
      {R"({"text": "T", "Messages": [{"Role": "User", "Content": "Q"}, {"role": "model", "content": "A"}]})", kPlain},
      {R"({"messages": "[{\"role\": \"user\", \"content\": \"Q\"}, {\"role\": \"assistant\", \"content\": \"A\"}]"})",
       kPlain},
      {R"({"messages": [{"role": "user", "content": "Q"}], "response": "A"})", kPlain},
      {R"({"messages": [{"role": "user", "content": [{"type": "text", "text": "Q", "image": null}, {"type": "text", "text": "R"}]},)"
       R"( {"role": "assistant", "content": "A", "tool_calls": null}]})",
       "<s>u:Q\nR<end>\na:[A<end>]"},
  });
  expect_refused(
      {{R"({"instruction": "Q", "text": "I"})", "'output' is missing"},
       {R"({"Output": "A", "OUTPUT": "B", "instruction": "Q"})", "two fields are called 'output'"},
       {R"({"instruction": "Q", "output": "A", "history": [["P"]]})", "entry 1 of 'history'"},
       {R"({"prompt": "Q", "chosen": "A", "rejected": "B"})", "dpo and orpo"},
       {R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "thinking": "T"}]})",
        "has only reasoning"}});
}

TEST_F(Layouts, TrainValuesAsTheyAreSpelled) {
  expect_all(
      {{R"({"instruction": "Q", "output": 42})", "<s>u:Q<end>\na:[42<end>]"},
       {R"({"instruction": 2.5, "output": 2.50})", "<s>u:2.5<end>\na:[2.50<end>]"},
       {R"({"question": "Q", "answer": 123456789012345678901234})", "<s>u:Q<end>\na:[123456789012345678901234<end>]"},
       {R"({"question": "Q", "answer": false})", "<s>u:Q<end>\na:[false<end>]"},
       {R"({"question": "Q", "answer": {"k":[1,2]}})", "<s>u:Q<end>\na:[{\"k\": [1, 2]}<end>]"}});
}

TEST_F(Layouts, NeverTrainAnAnswerThatIsLabelledBad) {
  const std::string records = R"({"prompt": "Q", "completion": "B", "label": false}
                                 {"prompt": "Q", "completion": "C", "Label": "FALSE"}
                                 {"instruction": "Q", "output": "D", "kto_tag": false}
                                 {"prompt": "Q", "completion": "A", "label": true})";
  EXPECT_EQ(shown(records), "<s>u:Q<end>\na:[A<end>]");
  EXPECT_THAT(report(records), HasSubstr("3 records were left out, whose label"));
  expect_refused({{R"({"prompt": "Q", "completion": "B", "label": false})", "marks a bad answer"},
                  {R"({"prompt": "Q", "completion": "B", "label": 0})", "may mark a bad answer or name a class"}});
  options.prompt_column = "prompt";
  options.response_column = "label";
  EXPECT_EQ(shown(R"({"prompt": "Q", "label": false})"), "<s>u:Q<end>\na:[false<end>]");
}

TEST_F(Layouts, AreReportedWithTheFieldsLeftOut) {
  EXPECT_EQ(
      report(R"({"id": 1, "instruction": "Q", "input": "", "output": "A", "Source": "x", "note": null}
                      {"id": 2, "question": "Q", "answer": "A"})"),
      "data: read in the layout instruction/output (1), question/answer (1); fields left out: 'Source' (1), 'id'\n");
  EXPECT_THAT(
      report(
          R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "thinking": "T"}]})"),
      HasSubstr("left out: 'reasoning_content'"));
}

TEST_F(Layouts, PairsKeepTheirPrompt) {
  options.kind = RecordKind::Preference;
  constexpr const char* kPlain = "<s>u:Q<end>\na:[A<end>]|<s>u:Q<end>\na:[B<end>]";
  expect_all({
      {R"({"Prompt": "Q", "Chosen": "A", "Rejected": "B"})", kPlain},
      {R"({"context": "Q", "chosen": "A", "rejected": "B"})", kPlain},
      {R"({"messages": [{"role": "user", "content": "P"}, {"role": "assistant", "content": "C"}], "question": "Q", "chosen": "A", "rejected": "B"})",
       "<s>u:P<end>\na:C<end>\nu:Q<end>\na:[A<end>]|<s>u:P<end>\na:C<end>\nu:Q<end>\na:[B<end>]"},
      {R"({"input": "Q", "chosen": "A", "rejected": "B"})", kPlain},
      {R"({"conversations": [{"from": "human", "value": "Q"}], "chosen": {"from": "gpt", "value": "A"}, "rejected": "B"})",
       kPlain},
      {R"({"input": {"messages": [{"role": "user", "content": "Q"}], "tools": []}, "preferred_output": [{"role": "assistant", "content": "A"}],)"
       R"( "non_preferred_output": [{"role": "assistant", "content": "B"}]})",
       kPlain},
      {R"({"prompt": [{"role": "user", "content": "Q"}], "chosen": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}],)"
       R"( "rejected": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "B"}]})",
       kPlain},
      {R"({"system": "S", "question": "Q", "chosen": 1, "rejected": 2})",
       "<s>s:S<end>\nu:Q<end>\na:[1<end>]|<s>s:S<end>\nu:Q<end>\na:[2<end>]"},
      {R"({"instruction": "Q", "input": "I", "history": [["P", "C"]], "chosen": "A", "rejected": "B"})",
       "<s>u:P<end>\na:C<end>\nu:Q\n\nI<end>\na:[A<end>]|<s>u:P<end>\na:C<end>\nu:Q\n\nI<end>\na:[B<end>]"},
      {R"({"chosen": "The sky is blue.", "rejected": "The sky is green."})",
       "<s>The sky is[ blue.</s>]|<s>The sky is[ green.</s>]"},
  });
  constexpr const char* kNoPrompt = "share no prompt";
  expect_refused({
      {R"({"chosen": "It is Lima.", "rejected": "It is Lisbon."})", kNoPrompt},
      {R"({"prompt": " ", "chosen": "A", "rejected": "B"})", kNoPrompt},
      {R"({"Frage": "Capital of Peru?", "chosen": "The city is Lima.", "rejected": "The city is Quito."})",
       "'Frage' may hold it"},
      {R"({"chosen": [{"role": "assistant", "content": "A"}], "rejected": [{"role": "assistant", "content": "B"}]})",
       kNoPrompt},
      {R"({"system": "S", "chosen": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}],)"
       R"( "rejected": [{"role": "user", "content": "R"}, {"role": "assistant", "content": "B"}]})",
       kNoPrompt},
  });
}

TEST_F(Layouts, PromptsAreThoseOfTraining) {
  options.kind = RecordKind::Prompt;
  expect_all({{R"({"Question": "Q", "context": "I", "answer": 1})", "<s>u:Q\n\nI<end>\na:"},
              {R"({"instruction": "Q", "history": [["P", "B"]]})", "<s>u:P<end>\na:B<end>\nu:Q<end>\na:"},
              {R"({"problem": "R", "prompt": [{"role": "user", "content": "Q"}]})", "<s>u:Q<end>\na:"},
              {R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]})",
               "<s>u:Q<end>\na:"}});
}

TEST_F(Layouts, BadRecordsCanBeLeftOut) {
  std::vector<std::string> errors;
  options.on_bad_record = [&](const std::string& error) { errors.push_back(error); };
  EXPECT_EQ(shown("{\"instruction\": \"Q\"}\n{\"text\": \"T\"}"), "<s>[T</s>]");
  EXPECT_THAT(errors, ::testing::ElementsAre(HasSubstr("line 1: 'output' is missing")));
}

TEST_F(Layouts, TokensStayInsideTheirMemory) {
  options.memory_bytes = 1 << 20;
  std::string records;
  for (int record = 0; record < 300; ++record) records += json_text({{"text", std::string(1000, 'x')}}) + '\n';
  EXPECT_ERROR(load(records), MemoryError, "raise --max-memory");
}

Json any_value(int depth) {
  static const std::vector<std::string> words = {
      "messages",    "conversations", "prompt",   "completion", "instruction", "input",      "output",
      "history",     "chosen",        "rejected", "text",       "label",       "tools",      "role",
      "content",     "from",          "value",    "user",       "assistant",   "tool",       "function_call",
      "tool_calls",  "function",      "name",     "arguments",  "parameters",  "properties", "type",
      "tool_result", "weight",        "system",   "",           "[]",          "{}"};
  const int kind = *rc::gen::resize(100, rc::gen::inRange(0, depth == 0 ? 4 : 8));
  if (kind < 4) return kind == 0 ? Json() : kind == 1 ? Json(0) : Json(*rc::gen::elementOf(words));
  Json value = kind == 4 ? Json::array() : Json::object();
  if (kind == 5)
    return Json::array({{{"role", *rc::gen::element<std::string>("user", "assistant", "tool", "function_call")},
                         {"content", any_value(depth - 1)},
                         {*rc::gen::elementOf(words), any_value(depth - 1)}}});
  for (int count = *rc::gen::resize(100, rc::gen::inRange(0, 5)); count > 0; --count)
    (value.is_array() ? value.emplace_back() : value[*rc::gen::elementOf(words)]) = any_value(depth - 1);
  return value;
}

TEST_F(Layouts, AnyRecordIsReadOrRefusedByItsLine) {
  EXPECT_TRUE(rc::check([&] {
    std::string records = "{\"prompt\": \"Q\", \"completion\": \"A\", \"chosen\": \"A\", \"rejected\": \"B\"}\n";
    for (int count = 0; count < 20; ++count) {
      Json record = Json::object();
      for (const char* key :
           {"messages", "prompt", "instruction", "input", "output", "history", "chosen", "rejected", "tools", "text"}) {
        if (*rc::gen::arbitrary<bool>()) record[key] = any_value(3);
      }
      records += json_text(record) + '\n';
    }
    options.on_bad_record = [](const std::string& error) {
      RC_ASSERT(error.find("data.jsonl line") != std::string::npos);
    };
    for (const RecordKind kind : {RecordKind::Answer, RecordKind::Preference, RecordKind::Prompt}) {
      options.kind = kind;
      RC_ASSERT(load(records).records.front().line == 1U);
    }
  }));
}

}  // namespace
}  // namespace ferrule
