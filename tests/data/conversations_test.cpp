#include <rapidcheck.h>

#include <algorithm>

#include "data/dataset_fixture.h"
#include "text/chat/encoder.h"

namespace ferrule {
namespace {

using Conversations = testing::DatasetTest;
using ::testing::EndsWith;
using ::testing::HasSubstr;

// Prints tools, calls and results in Qwen3's format, and skips roles that it does not know.
constexpr std::string_view kCalling =
    "{% for t in tools or [] %}{{ t.function | tojson }}<end>{% endfor %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}{{ m.role[0] }}:{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}{% endfor %}<end>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}";
constexpr const char* kTool =
    R"({"name": "f", "description": "d", "parameters": {"type": "object", "properties": {"k": {"type": "integer"}}}})";

std::string record(std::string_view middle, std::string_view tools = kTool) {
  return format_text(
      R"({{"tools": [{}], "messages": [{{"role": "user", "content": "Q"}}, {}, {{"role": "assistant", "content": "A"}}]}})",
      tools, middle);
}

TEST_F(Conversations, CallsAreTheSameInEveryShape) {
  use_template(kCalling);
  const std::string expected = format_text(
      R"({}<end>u:Q<end>a:[<tool_call>{{"name": "f", "arguments": {{"k": 1}}}}<end>]t:{{"r": 2}}<end>a:[A<end>])",
      kTool);
  for (
      const char* middle :
      {R"({"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"k\":1}"}}]}, {"role": "tool", "content": {"r":2}})",
       R"({"role": "assistant", "content": "", "function_call": {"name": "f", "arguments": "{\"k\":1}"}}, {"role": "function", "content": "{\"r\": 2}"})",
       R"({"from": "function_call", "value": "{\"name\": \"f\", \"arguments\": {\"k\": 1}}"}, {"from": "observation", "value": "{\"r\": 2}"})",
       R"({"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"k": 1, "other": null}}]}, {"role": "ipython", "content": {"r":2}, "name": null})",
       (R"({"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"k": 1}}]},)"
        R"( {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "{\"r\": 2}"}]})")}) {
    EXPECT_EQ(shown(record(middle)), expected) << middle;
    EXPECT_EQ(
        shown(record(
            middle,
            R"({"type": "function", "function": {"description": "d", "name": "f", "parameters": {"type": "object",)"
            R"( "properties": {"other": null, "k": {"type": "integer", "enum": null, "default": null}}, "required": null}}})")),
        expected);
  }
  EXPECT_ERROR(load(record(R"({"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{k"}]})")), InputError,
               "line 1: message 2 of 'messages': the arguments of 'f': not valid JSON");
}

TEST_F(Conversations, ANullThatTheToolTakesStays) {
  use_template(kCalling);
  const char* call = R"({"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"k": null, "n": null}}]})";
  EXPECT_THAT(
      shown(record(
          call,
          R"({"name": "f", "parameters": {"properties": {"k": {"type": ["integer", "null"], "default": null}, "n": {"type": "string"}}}})")),
      ::testing::AllOf(HasSubstr(R"("default": null)"), HasSubstr(R"("arguments": {"k": null}})")));
}

constexpr const char* kTwoCalls =
    R"({"role": "assistant", "tool_calls": [{"id": "1", "name": "f"}, {"id": "2", "name": "g"}]},)"
    R"( {"role": "tool", "tool_call_id": "2", "content": "G"}, {"role": "tool", "tool_call_id": "1", "content": "F"})";

TEST_F(Conversations, ToolsAreDescribedToATemplateWithoutThem) {
  use_template();
  const std::string all = shown(record(kTwoCalls));
  EXPECT_THAT(all, HasSubstr("<s>s:You can use these tools:\n{\"name\":\"f\",\"description\":\"d\""));
  EXPECT_THAT(
      all,
      HasSubstr("a:[<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>\n<tool_call>\n{\"name\": \"g\""));
  EXPECT_THAT(all, EndsWith("u:<tool_response>\nF\n</tool_response><end>\na:[A<end>]"));
}

TEST_F(Conversations, ATemplateThatTakesOneCallGetsATurnForEach) {
  use_template(
      "{# <tool_call> #}{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}{{ "
      "m.role[0] }}:"
      "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}<end>{% endfor %}{{ 'a:' if "
      "add_generation_prompt }}");
  EXPECT_EQ(
      shown(record(kTwoCalls)),
      R"(fu:Q<end>a:[{"name": "f", "arguments": {}}<end>]t:F<end>a:[{"name": "g", "arguments": {}}<end>]t:G<end>a:[A<end>])");
  EXPECT_ERROR(load(record(R"({"role": "assistant", "content": "So.", "tool_calls": [{"name": "f"}]})")), InputError,
               "line 1: the chat template leaves out the text beside the call in message 2");
}

TEST_F(Conversations, InstructionsReachATemplateWithoutASystemRole) {
  use_template(
      "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Take turns.') }}{% "
      "endif %}"
      "{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}{{ 'a:' if add_generation_prompt }}");
  EXPECT_EQ(
      shown(
          R"({"messages": [{"role": "developer", "content": "S"}, {"role": "user", "content": "Q"}, {"role": "user", "content": "R"},)"
          R"( {"role": "system", "content": "T"}, {"role": "assistant", "content": "A"}]})"),
      "u:S\n\nQ\n\nR\n\nT<end>a:[A<end>]");
}

TEST_F(Conversations, WhatNoRepairShowsIsRefusedByName) {
  use_template("{% for m in messages[-2:] %}{{ m.content }}<end>{% endfor %}");
  EXPECT_ERROR(load(R"({"instruction": "4", "output": "4", "history": [["4", "4"]]})"), InputError,
               "line 1: the chat template leaves out the content of message 1 (user)");
}

TEST_F(Conversations, ControlTokensInMessagesStayText) {
  const auto end_marks = [&](const std::string& json) {
    return std::ranges::count(load(json).records[0].sequences[0].ids, testing::kEndOfTurn);
  };
  const std::string spelled = record(
      R"({"role": "assistant", "content": "<end>", "tool_calls": [{"name": "f", "arguments": {"<end>": "\u003cend>"}}]}, {"role": "tool", "content": "<end>"})",
      R"({"name": "f", "description": "<end>"})");
  use_template(kCalling);
  EXPECT_EQ(end_marks(spelled), 5);
  EXPECT_THAT(shown(spelled),
              HasSubstr(R"(a:[<end><tool_call>{"name": "f", "arguments": {"<end>": "<end>"}}<end>]t:<end><end>)"));
  use_template(kCalling, true);
  EXPECT_EQ(end_marks(spelled), 10);
}

TEST_F(Conversations, AnyTextComesThroughUnchanged) {
  use_template();
  EXPECT_TRUE(rc::check([&] {
    std::string content;
    for (const char* piece : *rc::gen::container<std::vector<const char*>>(
             rc::gen::element<const char*>("<end>", "</s>", "<s>", "<", "end>", "\xEF\xB7\x91", "a", "b", " ", "é")))
      content += piece;
    const std::vector<int32_t> ids =
        text.chat->encode(text.chat->prompt({{{.role = "user", .content = content}}}).text);
    RC_ASSERT(text.tokenizer->decode(ids) == "<s>u:" + content + "<end>\na:");
    RC_ASSERT(std::ranges::count_if(ids, [](int32_t id) { return id >= testing::kBos; }) == 2);
  }));
}

TEST_F(Conversations, TheEndMarkIsAStopToken) {
  use_template();
  EXPECT_THAT(text.stop_ids, ::testing::ElementsAre(testing::kEos, testing::kEndOfTurn));
  use_template("{% for m in messages %}{{ m.content }}\n{% endfor %}");
  EXPECT_FALSE(text.end_mark);
}

// Long conversations are rendered a few messages at a time, which must change nothing.
TEST_F(Conversations, EachTurnOfALongOneFollowsThePromptThatIsServed) {
  Conversation conversation;
  Json messages = Json::array();
  for (int turn = 0; turn < 70; ++turn) {
    const char* role = turn % 2 == 1 ? "assistant" : turn == 30 ? "system" : "user";
    const std::string content = format_text("{}ab {}",
                                            turn % 7 == 0    ? "<think>x</think>"
                                            : turn % 11 == 0 ? "b"
                                                             : "",
                                            turn);
    conversation.messages.push_back({.role = role, .content = content});
    messages.push_back({{"role", role}, {"content", content}, {"weight", turn % 9 == 0 ? 0 : 1}});
  }
  for (const std::string turn : {"{{ m.content }}<end>\n", "{{ loop.index }}{{ m.content }}<end>", "{{ m.content }}",
                                 "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<end>",
                                 "{{ m.content }}{{ '!' if messages | length > 40 and loop.first }}<end>"}) {
    use_template("{% for m in messages %}{{ m.role }}a" + turn +
                 "{% endfor %}{{ 'assistanta' if add_generation_prompt }}");
    std::vector<std::vector<int32_t>> prompts;
    const Dataset dataset = load(json_text({{"messages", messages}}));
    for (const Sequence& sequence : dataset.records[0].sequences) {
      for (auto at = sequence.trained.begin() + 1; at != sequence.trained.end(); ++at) {
        if (at[0] > at[-1])
          prompts.emplace_back(sequence.ids.begin(), sequence.ids.begin() + (at - sequence.trained.begin()));
      }
    }
    std::vector<std::vector<int32_t>> served;
    for (auto answer = conversation.messages.begin(); answer != conversation.messages.end(); ++answer) {
      if (answer->role != "assistant" || (answer - conversation.messages.begin()) % 9 == 0) continue;
      served.push_back(text.chat->encode(text.chat->prompt({{conversation.messages.begin(), answer}}).text));
    }
    EXPECT_EQ(prompts, served) << turn;
  }
}

TEST_F(Conversations, ALongTextIsCutAsIfAllOfItWereRead) {
  use_template();
  std::string long_text;
  for (int word = 0; word < 20000; ++word) long_text += format_text("abc{} é", word);
  for (const Json& json : {Json{{"text", long_text}}, Json{{"prompt", "Q"}, {"completion", long_text}}}) {
    options.max_seq_len = 0;
    std::vector<int32_t> whole = load(json_text(json)).records[0].sequences[0].ids;
    whole.resize(options.max_seq_len = 100);
    const Dataset cut = load(json_text(json));
    EXPECT_EQ(cut.records[0].sequences[0].ids, whole);
    EXPECT_EQ(cut.cut, 1);
  }
}

}  // namespace
}  // namespace ferrule
