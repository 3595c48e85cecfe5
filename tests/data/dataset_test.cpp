#include "data/dataset.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <csignal>

#include "data/dataset_fixture.h"

namespace ferrule {
namespace {

using testing::DatasetTest;
using ::testing::ElementsAre;

constexpr std::string_view kTwoTurns =
    R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"},)"
    R"(              {"role": "user", "content": "R"}, {"role": "assistant", "content": "B"}]})";

TEST_F(DatasetTest, LayoutsWithATemplate) {
  use_template();
  for (const auto& [record, expected] : {
           std::pair<std::string_view, const char*>(R"({"text": "T", "id": 7, "label": 0})", "<s>[T</s>]"),
           {R"({"text": null, "instruction": "Q", "input": null, "output": "A"})", "<s>u:Q<end>\na:[A<end>]"},
           {R"({"system": "S", "instruction": "Q", "input": "I", "output": ""})",
            "<s>s:S<end>\nu:Q\n\nI<end>\na:[<end>]"},
           {R"({"prompt": "Q", "completion": "A<end>B"})", "<s>u:Q<end>\na:[A<end>B<end>]"},
           {R"({"problem": "Q", "thinking": "T", "solution": "A"})", "<s>u:Q<end>\na:[<think>\nT\n</think>\n\nA<end>]"},
           {R"({"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT ", "value": "A"}]})",
            "<s>u:Q<end>\na:[A<end>]"},
           {kTwoTurns, "<s>u:Q<end>\na:[A<end>]\nu:R<end>\na:[B<end>]"},
           {R"({"prompt": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}],)"
            R"( "completion": [{"role": "assistant", "content": [{"type": "text", "text": "B"}]}]})",
            "<s>u:Q<end>\na:A<end>\na:[B<end>]"},
           {R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "weight": 0},)"
            R"( {"role": "assistant", "content": "B"}, {"role": "user", "content": "R"}]})",
            "<s>u:Q<end>\na:A<end>\na:[B<end>]"},
       }) {
    EXPECT_EQ(shown(record), expected);
  }
}

TEST_F(DatasetTest, LayoutsWithoutATemplate) {
  EXPECT_EQ(shown(R"({"text": "<s>T</s>"})"), "<s>[T</s>]");
  EXPECT_EQ(shown(R"({"instruction": "Q", "input": "I", "output": "A"})"),
            "<s>### Instruction:\nQ\n\n### Input:\nI\n\n### Response:\n[A</s>]");
  EXPECT_EQ(shown(R"({"problem": "Q", "thinking": "T", "solution": "A"})"), "<s>Q\n\n[<think>\nT\n</think>\n\nA</s>]");
  EXPECT_EQ(shown(R"({"prompt": "a", "completion": "bc"})"), "<s>a[bc</s>]");
  EXPECT_EQ(shown(kTwoTurns),
            "<s>### Instruction:\nQ\n\n### Response:\n[A</s>]### Instruction:\nR\n\n### Response:\n[B</s>]");
  EXPECT_ERROR(load(R"({"messages": [{"role": "tool", "content": ""}]})"), InputError, "need a chat template");
}

TEST_F(DatasetTest, ColumnsOverrideTheLayout) {
  const std::string record = R"({"text": "T", "q": "Q", "r": "R", "empty": null})";
  options.text_columns = {"q", "empty", "r"};
  options.column_separator = "+";
  EXPECT_EQ(shown(record), "<s>[Q+R</s>]");
  options.response_column = "text";
  EXPECT_EQ(shown(record), "<s>Q+R[T</s>]");
  options.text_columns = {};
  EXPECT_ERROR(load(record), InputError, "together");
  options.prompt_column = "q";
  EXPECT_EQ(shown(record), "<s>Q[T</s>]");
  options.response_column = "";
  options.text_column = "r";
  use_template();
  EXPECT_EQ(shown(record), "<s>u:Q<end>\na:[R<end>]");
  options.text_column = "answer";
  EXPECT_ERROR(load(record), InputError, "line 1: 'answer' is missing; the fields are 'text', 'q'");
}

TEST_F(DatasetTest, TrainsThroughTheFirstOfTheClosingStopTokens) {
  use_template("{% for m in messages %}{{ m.content }}<end>\n{% endfor %}{{ eos_token if not add_generation_prompt }}");
  EXPECT_EQ(shown(kTwoTurns), "Q<end>\n[A<end>]\nR<end>\n[B<end>]");
}

TEST_F(DatasetTest, AddsAStopTokenThatTheTemplateLacks) {
  use_template("{% for m in messages %}{{ m.content }};{% endfor %}");
  EXPECT_EQ(shown(kTwoTurns), "Q;[A</s>]|Q;A;R;[B</s>]");
}

TEST_F(DatasetTest, KeepsReasoningThatTheTemplateDropsAfterOpeningIt) {
  use_template(
      "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
      "{{ '<think>\\n' if add_generation_prompt }}");
  EXPECT_EQ(shown(R"({"problem": "Q", "thinking": "T", "solution": "A"})"), "Q<end><think>\n[T\n</think>\n\nA<end>]");
}

TEST_F(DatasetTest, RefusesReasoningAfterAPromptThatClosesIt) {
  use_template(
      "{% for m in messages %}{{ m.content }}<end>{% endfor %}{{ '<think></think>' if add_generation_prompt }}");
  EXPECT_EQ(shown(R"({"prompt": "Q", "completion": "<think> </think>A"})"), "Q<end><think></think>[A<end>]");
  EXPECT_ERROR(load(R"({"problem": "Q", "thinking": "T", "solution": "A"})"), InputError, "turn thinking on");
}

TEST_F(DatasetTest, RefusesATemplateThatSkipsAnswers) {
  use_template("{% for m in messages %}{{ m.content | lower }}<end>{% endfor %}");
  EXPECT_EQ(shown(kTwoTurns), "q<end>[a<end>]r<end>[b<end>]");
  use_template("{% for m in messages if m.role == 'user' %}{{ m.content }}<end>{% endfor %}");
  EXPECT_ERROR(load(kTwoTurns), InputError, "leaves out the content of message 2");
}

TEST_F(DatasetTest, CountsCutAndDroppedRecords) {
  use_template();
  options.max_seq_len = 10;
  EXPECT_EQ(shown(kTwoTurns), "<s>u:Q<end>\na:[A<end>]");
  const Dataset dataset = load(R"({"prompt": "Q", "completion": "A"}
                                  {"prompt": "Q", "completion": "A long answer"}
                                  {"prompt": "A long question", "completion": "A"}
                                  {"text": " "}
                                  {"messages": [{"role": "user", "content": "Q"}]}
                                  {"instruction": "", "output": ""})");
  EXPECT_EQ(dataset.cut, 2);
  EXPECT_EQ(dataset.dropped, 4);
  ASSERT_EQ(dataset.records.size(), 2);
  EXPECT_EQ(dataset.records[1].sequences[0].ids.size(), 10);

  EXPECT_ERROR(load(R"({"prompt": "A long question", "completion": "A"})"), InputError, "raise --max-seq-len");
  EXPECT_ERROR(load(R"({"text": ""})"), InputError, "none of its 1 records");
  EXPECT_ERROR(load("\n \n"), InputError, "has no records");
  EXPECT_ERROR(load("[ ]"), InputError, "has no records");
}

TEST_F(DatasetTest, ABadRecordIsNamedByItsLine) {
  use_template();
  options.vocab_size = testing::kEndOfTurn;
  for (const auto& [record, message] : {
           std::pair(R"({"text": "a)", "not valid JSON: parse error at column 12"),
           {R"("text")", "a record must be an object"},
           {R"({"title": "Q"})", "no known layout: the fields are 'title'"},
           {R"({"instruction": "Q", "output": null})", "'output' is missing"},
           {R"({"instruction": "Q", "output": [7]})", "'output' must be a string, not a list"},
           {R"({"messages": "hi"})", "'messages' must be a list"},
           {R"({"messages": [{"role": "user"}]})", "message 1 of 'messages': 'content' is missing"},
           {R"({"messages": [{"role": "asistant", "content": ""}]})", "message 1 of 'messages': the role 'asistant'"},
           {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "message 1 of 'messages': content"},
           {R"({"messages": [], "tools": 1})", "'tools' must be a list"},
           {R"({"text": "<end>"})", "token id 260 ('<end>') is outside the model's vocabulary of 260"},
       }) {
    EXPECT_ERROR(load(format_text("{{\"text\": \"a\"}}\n\n{}\nalso bad", record)), InputError,
                 format_text("data.jsonl line 3: {}", message));
  }
  use_template("{{ raise_exception('No.') }}");
  EXPECT_ERROR(load(kTwoTurns), InputError, "data.jsonl line 1: " + (folder / "chat_template.jinja line 1").string());
}

TEST_F(DatasetTest, RefusesOtherFilesByName) {
  EXPECT_ERROR(load("[{\"text\": \"a\"},\n{\"text\": \"b\"}"), InputError,
               "line 2: not valid JSON: the array is never");
  EXPECT_ERROR(load("[]\n[]"), InputError, "line 2: text follows the JSON array");
  EXPECT_ERROR(load_dataset(DataSource::of_file(folder / "none.jsonl"), text, options), InputError, "none.jsonl");
}

TEST_F(DatasetTest, TheFingerprintFollowsOnlyTokensAndMasks) {
  const uint64_t clean = load("{\"text\": \"x\"}\n{\"text\": \"yz\"}\n").fingerprint;
  const Dataset windows = load("\xEF\xBB\xBF{\"text\": \"x\"}\r\n\r\n  {\"id\": 1, \"text\": \"yz\"}");
  const Dataset array = load("[\n {\n  \"text\": \"x\"\n },\n {\"text\": \"yz\"}\n]\n");
  EXPECT_EQ(windows.fingerprint, clean);
  EXPECT_EQ(array.fingerprint, clean);
  EXPECT_EQ(load("{\"text\": \"x\"}\r{\"text\": \"yz\"}\r").fingerprint, clean);
  EXPECT_THAT((std::vector{windows.records[1].line, array.records[0].line, array.records[1].line}),
              ElementsAre(3, 2, 5));

  EXPECT_NE(load("{\"text\": \"yz\"}\n{\"text\": \"x\"}").fingerprint, clean);
  EXPECT_NE(load("{\"text\": \"x\"}\n{\"prompt\": \"y\", \"completion\": \"z\"}").fingerprint, clean);
}

TEST_F(DatasetTest, ThreadsKeepTheOrder) {
  use_template();
  std::string lines;
  for (int index = 0; index < 500; ++index)
    lines += json_text({{"prompt", "Q"}, {"completion", std::to_string(index)}}) + '\n';
  const uint64_t threaded = load(lines).fingerprint;
  options.threads = 1;
  EXPECT_EQ(load(lines).fingerprint, threaded);
}

TEST_F(DatasetTest, StopsOnRequest) {
  os::catch_stop_signals();
  std::raise(SIGTERM);
  EXPECT_THROW(load(R"({"text": "a"})"), Interrupted);
  os::clear_stop_request();
}

std::string any_punctuation() {
  return *rc::gen::container<std::string>(rc::gen::elementOf(std::string("[]{},\"\\\n a")));
}

TEST_F(DatasetTest, AnyPunctuationIsRefused) {
  EXPECT_TRUE(rc::check([&] { RC_ASSERT_THROWS_AS(load(any_punctuation()), InputError); }));
}

}  // namespace
}  // namespace ferrule
