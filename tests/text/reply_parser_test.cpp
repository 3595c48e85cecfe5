#include "text/reply_parser.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "parsed_reply.h"
#include "support/expect_error.h"
#include "text/reply/literals.h"
#include "text/reply/markup.h"

namespace ferrule {
namespace testing {

void PrintTo(const ParsedReply& reply, std::ostream* out) {
  *out << json_text(Json::array({reply.reasoning, reply.content, reply.calls, reply.cut_off}));
}

}  // namespace testing
namespace {

using enum CallFormat;
using testing::parse_reply;
using testing::ParsedReply;

// Harmony, which frames every part of a reply, has tests of its own.
constexpr std::array kFormats = {Qwen3,       Qwen3Coder, Llama3,     MiniMax, Glm, Mistral,
                                 MistralList, DeepSeek3,  DeepSeek31, Gemma4,  Lfm2};

const Json& tools() {
  static const Json list = Json::parse(R"([
    {"type": "function", "function": {"name": "now"}},
    {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {
      "text": {"type": "string"}, "count": {"type": "integer"}, "flag": {"type": "boolean"}, "list": {"type": "array"},
      "maybe": {"type": ["string", "null"]}, "either": {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/point"}]},
      "code": {"$ref": "#/$defs/code"}, "level": {"enum": ["1", 2]}, "loop": {"$ref": "#/properties/loop"}},
      "$defs": {"point": {"type": "object"}, "code": {"allOf": [{"type": "string"}, {"minLength": 1}]}}}}}])");
  return list;
}

// Also checks that a byte at a time gives the same.
ParsedReply parse(const ReplyShape& shape, const std::string& text) {
  std::vector<std::string> bytes;
  for (const char byte : text) bytes.emplace_back(1, byte);
  ParsedReply whole = parse_reply(shape, tools(), {text});
  EXPECT_EQ(parse_reply(shape, tools(), bytes), whole) << text;
  return whole;
}

ParsedReply call(const std::string& name, const std::string& arguments) { return {.calls = {{name, arguments}}}; }

// A call as the format's chat templates write it.
std::string written(CallFormat format, const std::string& name, const Json& arguments) {
  if (format == Llama3) return format_text(R"({{"name": "{}", "parameters": {}}})", name, arguments.dump());
  if (format == Qwen3) {
    return format_text("<tool_call>\n{{\"name\": \"{}\", \"arguments\": {}}}\n</tool_call>", name, arguments.dump());
  }
  if (format == Gemma4) return format_text("<|tool_call>call:{}{}<tool_call|>", name, text::gemma_literal(arguments));
  if (format == Harmony)
    return format_text("<|channel|>commentary to=functions.{} <|constrain|>json<|message|>{}", name, arguments.dump());
  if (format == Lfm2) {
    std::string list;
    for (const auto& [key, value] : arguments.items())
      list += (list.empty() ? "" : ", ") + key + '=' + text::python_literal(value);
    return format_text("<|tool_call_start|>[{}({})]<|tool_call_end|>", name, list);
  }
  if (format == Mistral) return format_text("[TOOL_CALLS]{}[ARGS]{}", name, arguments.dump());
  if (format == MistralList)
    return format_text(R"([TOOL_CALLS] [{{"name": "{}", "arguments": {}}}])", name, arguments.dump());
  if (format == DeepSeek3 || format == DeepSeek31) {
    const std::string inside = format == DeepSeek3
                                   ? format_text("function<｜tool▁sep｜>{}\n```json\n{}\n```", name, arguments.dump())
                                   : format_text("{}<｜tool▁sep｜>{}", name, arguments.dump());
    return "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>" + inside + "<｜tool▁call▁end｜><｜tool▁calls▁end｜>";
  }
  std::string body;
  for (const auto& [key, value] : arguments.items()) {
    std::string bare = value.is_string() ? value.get<std::string>() : value.dump();
    if (format == Qwen3Coder && value.is_boolean()) bare = value == true ? "True" : "False";
    if (format == Qwen3Coder && value.is_null()) bare = "None";
    if (format == Qwen3Coder) body += format_text("<parameter={}>\n{}\n</parameter>\n", key, bare);
    if (format == MiniMax) body += format_text("<parameter name=\"{}\">{}</parameter>\n", key, bare);
    if (format == Glm) body += format_text("<arg_key>{}</arg_key><arg_value>{}</arg_value>", key, bare);
  }
  if (format == Glm) return format_text("<tool_call>{}{}</tool_call>", name, body);
  if (format == Qwen3Coder) return format_text("<tool_call>\n<function={}>\n{}</function>\n</tool_call>", name, body);
  return format_text("<minimax:tool_call>\n<invoke name=\"{}\">\n{}</invoke>\n</minimax:tool_call>", name, body);
}

std::string thinking(CallFormat format) { return std::string(text::marks_of(reasoning_format_of(format)).open); }
std::string thought_over(CallFormat format) { return std::string(text::marks_of(reasoning_format_of(format)).close); }

std::string joined(const std::vector<std::string>& words) {
  std::string text;
  for (const int index : *rc::gen::container<std::vector<int>>(rc::gen::inRange<int>(0, 1 << 20))) {
    text += words[index % words.size()];
  }
  return text;
}

std::vector<std::string> cut_anywhere(const std::string& text) {
  std::vector<std::string> parts;
  const size_t longest = *rc::gen::element(1, 3, 12, 60);
  auto state = *rc::gen::arbitrary<uint32_t>();
  for (size_t at = 0; at < text.size(); at += parts.back().size()) {
    state = state * 1664525 + 1013904223;
    parts.push_back(text.substr(at, 1 + (state >> 16) % longest));
  }
  return parts;
}

std::string awkward_text() {
  return joined({"a",
                 " ",
                 "\n",
                 "\"",
                 "\\",
                 "<",
                 ">",
                 "{",
                 "}",
                 "é",
                 "😀",
                 "\t",
                 "\x01",
                 "</parameter>x",
                 "</arg_value>x",
                 "<think>",
                 "12",
                 "null",
                 "<tool_call>x",
                 "'",
                 "',",
                 "<|",
                 "<tool_call|>",
                 ")]"});
}

TEST(ReplyParser, ReasoningLosesItsMarkersAndTheirLineBreaks) {
  const ParsedReply expected = {.reasoning = "a\n\n<b", .content = "  c <think>d</think>\n"};
  EXPECT_EQ(parse({}, "\n<think>\na\n\n<b\n</think>\n\n  c <think>d</think>\n"), expected);
  EXPECT_EQ(parse({.starts_in_reasoning = true}, "a\n\n<b</think>  c <think>d</think>\n"), expected);
  EXPECT_EQ(parse({}, "<think>a</thi"), ParsedReply{.reasoning = "a</thi"});
  EXPECT_EQ(parse({}, " <thin"), ParsedReply{.content = " <thin"});
  EXPECT_EQ(parse({.may_reason = false}, "<think>a</think>"), ParsedReply{.content = "<think>a</think>"});
  EXPECT_TRUE(ends_in_open_reasoning("assistant\n<think>\n"));
  EXPECT_FALSE(ends_in_open_reasoning("<think>\n\n</think>\n\n"));
}

TEST(ReplyParser, KnowsWhenItIsInReasoning) {
  ReplyParser parser({}, nullptr);
  EXPECT_FALSE(parser.in_reasoning());
  parser.push("<think>");
  EXPECT_TRUE(parser.in_reasoning());
  parser.push("a</think>");
  EXPECT_FALSE(parser.in_reasoning());
}

TEST(ReplyParser, FormatsHaveNames) {
  for (const CallFormat format : kFormats) EXPECT_EQ(parse_call_format(call_format_name(format)), format);
  EXPECT_ERROR(parse_call_format("hermes"), InputError, "qwen3_coder");
}

TEST(ReplyParser, DropsOnlyTheSpaceThatTheTemplateAddsAgain) {
  const auto content = [](CallFormat format, const std::string& before, const std::string& after) {
    return parse({format}, before + written(format, "now", Json::object()) + after).content;
  };
  EXPECT_EQ(content(Qwen3, "See. \n\n", "\n"), "See. \n");
  EXPECT_EQ(content(MiniMax, "See.\n", ""), "See.");
  EXPECT_EQ(content(Qwen3Coder, "See. \n\n", "\n"), "See.");
  EXPECT_EQ(content(Qwen3, "\n\n", "\nDone."), "Done.");
  EXPECT_EQ(content(Glm, "See.\n", "\nDone."), "See.\nDone.");
}

TEST(ReplyParser, ArgumentsComeBeforeTheCallEnds) {
  for (const CallFormat format : kFormats) {
    for (const char* key : {"text", "maybe", "unknown"}) {
      const std::string text = written(format, "f", {{key, "so far, so good"}});
      ReplyParser parser({format}, tools());
      ParsedReply reply;
      reply.add(parser.push(text.substr(0, text.find(", so good"))));
      ASSERT_EQ(reply.calls.size(), 1) << text;
      EXPECT_TRUE(reply.calls[0].second.ends_with("\"so far")) << text;
      parser.finish();
      EXPECT_TRUE(parser.cut_off());
    }
  }
}

TEST(ReplyParser, BareValuesAreTypedByTheSchema) {
  for (const auto& [key, bare, json] : std::vector<std::array<std::string, 3>>{
           {"text", "12", R"("12")"},      {"text", " null ", R"(" null ")"},  {"text", "", R"("")"},
           {"count", " 12\n", "12"},       {"count", "many", R"("many")"},     {"flag", "True", "true"},
           {"list", "[1, 2]", "[1, 2]"},   {"list", "['a']", R"(["a"])"},      {"maybe", "null", "null"},
           {"maybe", "true", R"("true")"}, {"maybe", "[]", R"("[]")"},         {"either", "{}", "{}"},
           {"either", "{a}", R"("{a}")"},  {"either", "7", R"("7")"},          {"code", "007", R"("007")"},
           {"code", "7", R"("7")"},        {"level", "1", R"("1")"},           {"level", "2", "2"},
           {"unknown", "1.5", "1.5"},      {"unknown", "1e999", R"("1e999")"}, {"unknown", "\"a\"", R"("\"a\"")"},
           {"loop", "[1]", "[1]"}}) {
    for (const CallFormat format : {Qwen3Coder, MiniMax, Glm}) {
      EXPECT_EQ(parse({format}, written(format, "f", {{key, bare}})),
                call("f", format_text(R"({{"{}": {}}})", key, json)));
    }
  }
}

TEST(ReplyParser, ReadsTheSlipsThatModelsMake) {
  const ParsedReply count = call("f", R"({"count": 1})");
  EXPECT_EQ(parse({Qwen3}, R"(<tool_call>{"name":"f","arguments":{"count": 1}</tool_call>)"), count);
  EXPECT_EQ(parse({Qwen3}, R"(<tool_call>{"name":"f","parameters":{"count": 1}}})"), count);
  EXPECT_EQ(parse({Qwen3}, R"(<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>)"), call("f", R"({"a":1})"));
  EXPECT_EQ(parse({Qwen3}, R"(<tool_call>{"name": "f", "arguments": "{}"}</tool_call>)"), call("f", "{}"));
  EXPECT_EQ(parse({Qwen3}, R"(<tool_call>{"name": "other"}</tool_call>)"), call("other", "{}"));
  EXPECT_EQ(parse({Qwen3}, "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"\n\"}}"),
            call("f", R"({"a": "\n"})"));
  EXPECT_EQ(parse({Llama3}, R"(<|python_tag|>{"type": "function", "name": "f", "parameters": {"count": 1}})"), count);
  EXPECT_EQ(parse({Llama3}, R"({"name": "now", "parameters": {}}; {"name": "f", "parameters": {}})").calls.size(), 2);
  EXPECT_EQ(parse({Qwen3Coder}, "<function=f>\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>"), count);
  EXPECT_EQ(parse({Qwen3Coder}, "<tool_call><function=f><parameter=count>1</parameter></tool_call>"), count);
  EXPECT_EQ(parse({Qwen3Coder}, "<function=f>\n<parameter=text>\na\n<parameter=count>\n1\n</function>\n</tool_call>"),
            call("f", R"({"text": "a", "count": 1})"));
  EXPECT_EQ(parse({Glm}, "<tool_call>f\n<arg_key>count</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"), count);
  EXPECT_EQ(
      parse({MiniMax}, R"(<minimax:tool_call><invoke name="f"></invoke> <invoke name="now"></invoke>)").calls.size(),
      2);
}

TEST(ReplyParser, MendsPythonsLiteralsAndStrayBackslashes) {
  for (const auto& [wrong, right] : std::vector<std::pair<std::string, std::string>>{
           {R"(['it\'s', "a 'b'", 'say "c"', '\xe9'])", R"(["it's", "a 'b'", "say \"c\"", "\u00e9"])"},
           {"[{'dry': True, 'at': None, 'True': (1, False,),},]", R"([{"dry": true, "at": null, "True": [1, false]}])"},
           {R"(["D:\data\users\u00e9 \d+\n\\"])", R"(["D:\\data\\users\u00e9 \\d+\n\\"])"},
           {"[\"a\nb\"]", R"(["a\nb"])"}}) {
    const ParsedReply expected = call("f", "{\"list\": " + right + '}');
    EXPECT_EQ(parse({Qwen3Coder}, written(Qwen3Coder, "f", {{"list", wrong}})), expected);
    EXPECT_EQ(parse({Qwen3}, R"(<tool_call>{"name": "f", "arguments": {"list": )" + wrong + "}}</tool_call>"),
              expected);
    EXPECT_EQ(parse({Mistral}, "[TOOL_CALLS]f[ARGS]{'list': " + wrong + '}'), expected);
  }
  EXPECT_EQ(parse({Qwen3}, "<tool_call>{'name': 'f', 'arguments': {'flag': True}}</tool_call>"),
            call("f", R"({"flag":true})"));
  EXPECT_EQ(parse({Glm}, written(Glm, "f", {{"text", "['a']"}})), call("f", R"({"text": "['a']"})"));
}

TEST(ReplyParser, ReadsSeveralCallsOfMistralAndDeepSeek) {
  const ParsedReply two = {.content = "So.", .calls = {{"f", "{}"}, {"now", "{}"}}};
  EXPECT_EQ(
      parse({MistralList},
            R"(So.[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "abcdefghi"}, {"name": "now", "arguments": {}}])"),
      two);
  EXPECT_EQ(parse({Mistral}, "So.[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{}[TOOL_CALLS]now[ARGS]{}"), two);
  EXPECT_EQ(
      parse(
          {DeepSeek3},
          "So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{}\n```<｜tool▁call▁end｜>\n"
          "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"),
      two);
}

TEST(ReplyParser, ReadsGemmasOwnQuoting) {
  const auto arguments = [](const std::string& text) {
    return parse({Gemma4}, "<|tool_call>call:f" + text + "<tool_call|>");
  };
  EXPECT_EQ(arguments(R"({k:<|"|>a "b", c:{d}\n<|"|>,n:1})"), call("f", R"({"k": "a \"b\", c:{d}\\n", "n": 1})"));
  EXPECT_EQ(arguments(R"({a:[-1.5e-07,true,null,{<|"|>b,<|"|>:[]}],file name:{},xml:lang:<|"|><|"|>})"),
            call("f", R"({"a": [-1.5e-07, true, null, {"b,": []}], "file name": {}, "xml:lang": ""})"));
  // Slips: JSON's quotes, none, Python's constants, and one brace too many or too few.
  const ParsedReply expected = call("f", R"({"a": "b c", "d": [null]})");
  for (const char* text : {R"({"a": "b c", "d": [null]})", "{a:b c,d:[None,],}}", "{ a : 'b c', d:[null"})
    EXPECT_EQ(arguments(text), expected);
}

TEST(ReplyParser, GemmasThoughtIsNeverText) {
  const ParsedReply expected = {.reasoning = "Hm.", .content = "<think>So.</think>"};
  EXPECT_EQ(parse({Gemma4}, "<|channel>thought\nHm.\n<channel|><think>So.</think>"), expected);
  EXPECT_EQ(parse({.format = Gemma4, .starts_in_reasoning = true}, "Hm.<channel|><think>So.</think>"), expected);
  for (const char* text : {"<|channel>thought\n<channel|>So.", "<channel|>So."})
    EXPECT_EQ(parse({.format = Gemma4, .may_reason = false}, text), ParsedReply{.content = "So."});
  EXPECT_EQ(parse({Gemma4}, "So.\n\n<|tool_call>call:now{}<tool_call|>").content, "So.\n\n");
}

TEST(ReplyParser, ReadsPythonCalls) {
  const auto calls = [](const std::string& text) {
    return parse({Lfm2}, "<|tool_call_start|>" + text + "<|tool_call_end|>");
  };
  EXPECT_EQ(calls(R"([f(a='it\'s', b="\x41\101\U0001F600\d", c=(1, .5, None), d={'e': True, "f": false},), now()])"),
            (ParsedReply{
                .calls = {{"f", R"({"a": "it's", "b": "AA😀\\d", "c": [1, 0.5, null], "d": {"e": true, "f": false}})"},
                          {"now", "{}"}}}));
  EXPECT_EQ(calls("[f(text='''a\n'b', c''')]"), call("f", R"({"text": "a\n'b', c"})"));
  EXPECT_EQ(calls("[f(text='it's 5 o'clock')]"), call("f", R"({"text": "it's 5 o'clock"})"));
  EXPECT_EQ(calls("f('a', 2, flag = True"), call("f", R"({"text": "a", "count": 2, "flag": true})"));
  EXPECT_EQ(parse({Lfm2}, "<|tool_call_start|>[now()]<|tool_call_end|>Checking."),
            (ParsedReply{.content = "Checking.", .calls = {{"now", "{}"}}}));
  EXPECT_EQ(calls("[f(text=open('a'))]"),
            (ParsedReply{.content = "('a'))]<|tool_call_end|>", .calls = {{"f", R"({"text": "open")"}}}));
}

constexpr const char* kNext = "<|end|><|start|>assistant";

TEST(Harmony, TheRecipientComesBeforeOrAfterTheChannel) {
  for (const std::string header :
       {" to=functions.f<|channel|>commentary json", " to=functions.f<|channel|>commentary <|constrain|>json",
        "<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json", "<|channel|>commentary to=functions.f",
        "<|channel|>analysis to=functions.f code", "<|channel|>commentary to=f",
        "<|channel|>commentary to=functions.f<|channel|>commentary json"}) {
    const std::string text = header + R"(<|message|>{"text": "<|end|><|start|>"})";
    ParsedReply expected = call("f", R"({"text": "<|end|><|start|>"})");
    EXPECT_EQ(parse({Harmony}, text), expected);
    expected.reasoning = "Hm.";
    expected.content = "Wait.";
    EXPECT_EQ(
        parse({Harmony},
              format_text("<|channel|>analysis<|message|>Hm.{0}<|channel|>commentary<|message|>Wait.{0}{1}<|call|>",
                          kNext, text)),
        expected);
  }
}

TEST(Harmony, MessagesKeepTheirText) {
  EXPECT_EQ(
      parse({.format = Harmony, .starts_in_reasoning = true},
            format_text("a{0}<|channel|>analysis<|message|>b {0}<|channel|>final<|message|>\nUse <|end|> so.", kNext)),
      (ParsedReply{.reasoning = "a\nb ", .content = "\nUse <|end|> so."}));
  for (const char* text : {"Yes, sir.", "<|channel|>final Yes, sir.", "<|channel|>final<|message|>Yes, sir.<|end|>",
                           "<|channel|>final <|constrain|>json<|message|>Yes, sir.<|return|>"})
    EXPECT_EQ(parse({Harmony}, text), ParsedReply{.content = "Yes, sir."});
  const std::string odd = format_text("\"{}\"", kNext);
  EXPECT_EQ(parse({.format = Harmony, .starts_in_answer = true, .answer_is_constrained = true}, odd).content, odd);
  EXPECT_EQ(parse({Harmony}, "<|channel|>analysis to=python<|message|>print(1)"), call("python", "print(1)"));
  EXPECT_EQ(parse({Harmony}, " to=functions.now<|channel|>commentary<|message|>"), call("now", "{}"));
  EXPECT_EQ(parse_reply({Harmony}, Json(), {written(Harmony, "now", Json::object())}).content, "to=functions.now {}");
}

TEST(Harmony, AReplyThatIsCutShowsNoHeader) {
  for (const char* header : {"", "<|channel|>", "<|channel|>comment", "<|channel|>commentary to", " to=functions.no"}) {
    EXPECT_EQ(parse({Harmony}, format_text("<|channel|>analysis<|message|>a{}{}", kNext, header)),
              ParsedReply{.reasoning = "a"});
  }
  ReplyParser parser({Harmony}, tools());
  parser.push("<|channel|>analysis<|message|>a");
  EXPECT_TRUE(parser.in_reasoning());
  parser.push("<|end|>");
  EXPECT_FALSE(parser.in_reasoning());
  ParsedReply reply;
  reply.add(parser.push(R"(<|start|>assistant to=functions.f<|channel|>commentary<|message|>{"text": "so far)"));
  EXPECT_EQ(reply, call("f", R"({"text": "so far)"));
  parser.finish();
  EXPECT_TRUE(parser.cut_off());
}

TEST(Harmony, CallsMayComeInAnotherFormat) {
  EXPECT_EQ(parse({.format = Qwen3, .reasoning = ReasoningFormat::Harmony},
                  format_text("<|channel|>analysis<|message|>a{}<|channel|>final<|message|>b\n{}", kNext,
                              written(Qwen3, "now", Json::object()))),
            (ParsedReply{.reasoning = "a", .content = "b", .calls = {{"now", "{}"}}}));
}

TEST(Harmony, GeneratedRepliesComeBack) {
  EXPECT_TRUE(rc::check([] {
    const Json arguments = {{"text", awkward_text()}, {"list", {awkward_text(), nullptr}}};
    ParsedReply expected = {.reasoning = awkward_text(), .content = awkward_text()};
    if (*rc::gen::arbitrary<bool>()) expected.calls = {{"f", arguments.dump()}};
    std::string text = format_text("<|channel|>analysis<|message|>{}{}<|channel|>{}<|message|>{}", expected.reasoning,
                                   kNext, expected.calls.empty() ? "final" : "commentary", expected.content);
    if (!expected.calls.empty()) text += kNext + written(Harmony, "f", arguments);
    RC_ASSERT(::testing::PrintToString(parse_reply({Harmony}, tools(), cut_anywhere(text))) ==
              ::testing::PrintToString(expected));
  }));
}

TEST(Harmony, AnyTextGivesTheSameHoweverItIsCut) {
  EXPECT_TRUE(rc::check([] {
    const std::string text = joined({kNext,
                                     "<|end|>",
                                     "<|call|>",
                                     "<|start|>",
                                     "<|channel|>",
                                     "<|message|>",
                                     "<|message|>",
                                     "<|constrain|>",
                                     "analysis",
                                     "final",
                                     "commentary",
                                     " to=functions.f",
                                     "to",
                                     "json",
                                     " ",
                                     std::string(250, ' '),
                                     "{",
                                     "}",
                                     "\"",
                                     "\\",
                                     "<",
                                     "\xE2\x82",
                                     "\xAC",
                                     "<tool_call>",
                                     R"({"name": "f", "arguments": )"});
    for (const CallFormat format : {Harmony, Qwen3}) {
      const ReplyShape shape = {.format = format,
                                .starts_in_reasoning = *rc::gen::arbitrary<bool>(),
                                .reasoning = ReasoningFormat::Harmony,
                                .answer_is_constrained = *rc::gen::arbitrary<bool>()};
      RC_ASSERT(::testing::PrintToString(parse_reply(shape, tools(), cut_anywhere(text))) ==
                ::testing::PrintToString(parse_reply(shape, tools(), {text})));
    }
  }));
}

TEST(ReplyParser, RewardsSeeOnlyTheAnswer) {
  for (const char* reply : {"7", "<think>6</think>7", "<|channel>thought\n6<channel|>7",
                            "<|channel|>analysis<|message|>6<|end|><|start|>assistant<|channel|>final<|message|>7"})
    EXPECT_EQ(text::after_reasoning(reply), "7");
}

TEST(ReplyParser, WholeCallsThatEndOpenReasoningCount) {
  for (const CallFormat format :
       {Qwen3, Qwen3Coder, MiniMax, Glm, Mistral, MistralList, DeepSeek3, DeepSeek31, Gemma4, Lfm2}) {
    const std::string one = written(format, "now", Json::object());
    EXPECT_EQ(parse({format}, thinking(format) + "Not " + one + ", but:\n\n" + one + '\n' + one + '\n'),
              (ParsedReply{.reasoning = "Not " + one + ", but:", .calls = {{"now", "{}"}, {"now", "{}"}}}));
    const std::string other = written(format, "f", {{"text", "so far"}});
    for (const std::string& thought : {one + " perhaps", other.substr(0, other.find(" far"))})
      EXPECT_EQ(parse({format}, thinking(format) + thought), ParsedReply{.reasoning = thought});
  }
}

TEST(ReplyParser, WhatIsNotACallStaysAsItIs) {
  for (const CallFormat format : kFormats) {
    for (const std::string text :
         {"a <tool_ca", "Use \n<tool_call> and </tool_call> for that.", "<tool_call>\n{\"name\": 1}\n</tool_call>",
          "<tool_call>{\"name\": \"f\" oops}</tool_call>", R"({"name": "Ann", "parameters": {}})", "{\"a\": 1}\n",
          R"({"name": "f", "age": 3})", "<function=other>\n</function>", "<minimax:tool_call>\n<invoke name=f>",
          "<|python_tag|>print(1)", "<|tool_call>call me", "<|tool_call_start|>[1, 2]",
          R"(Say {"name": "f", "parameters": {}})", " \n"}) {
      EXPECT_EQ(parse({format}, text), ParsedReply{.content = text});
    }
    const std::string text = written(format, "f", {{"count", 1}});
    EXPECT_EQ(parse_reply({format}, Json::array(), {text}), ParsedReply{.content = text});
    EXPECT_EQ(parse({format}, thinking(format) + text + thought_over(format)), ParsedReply{.reasoning = text});
  }
}

TEST(ReplyParser, ACallThatGoesWrongKeepsItsText) {
  EXPECT_EQ(parse({Qwen3}, R"(<tool_call>{"name": "f", "arguments": {a: [1</tool_call>)"), call("f", "{a: [1"));
  EXPECT_EQ(parse({Glm}, "<tool_call>f<arg_key>count</arg_key><arg_value>1</arg_value><arg_key>a</arg_key>b"),
            (ParsedReply{.content = "<arg_key>a</arg_key>b", .calls = {{"f", R"({"count": 1)"}}}));
  EXPECT_EQ(parse({Glm}, "<tool_call>f<arg_key>list</arg_key><arg_value>[1, "),
            (ParsedReply{.calls = {{"f", R"({"list": [1, )"}}, .cut_off = true}));
}

TEST(ReplyParser, GeneratedCallsComeBack) {
  EXPECT_TRUE(rc::check([] {
    for (const CallFormat format : kFormats) {
      const std::string reasoning = "r" + awkward_text() + ".";
      const std::string content = format == Llama3 || *rc::gen::arbitrary<bool>() ? "" : "Let me <see>.";
      std::string text = thinking(format) + '\n' + reasoning + '\n' + thought_over(format) + "\n\n" + content;
      std::vector<Json> calls(*rc::gen::element(1, 2, 3));
      for (Json& arguments : calls) {
        arguments = {{"text", awkward_text()},
                     {"count", *rc::gen::arbitrary<int64_t>()},
                     {"flag", *rc::gen::arbitrary<bool>()},
                     {"list", {awkward_text(), 0.5, Json::object()}},
                     {"maybe", nullptr},
                     {"either", {{"k", awkward_text()}}}};
        for (int left_out = *rc::gen::element(0, 2, 6); left_out > 0; --left_out) arguments.erase(arguments.begin());
        text += (text::markup_of(format).adjoins_content ? "" : "\n") + written(format, "f", arguments);
      }
      const ParsedReply reply = parse_reply({format}, tools(), cut_anywhere(text));
      RC_ASSERT(reply.reasoning == reasoning);
      RC_ASSERT(reply.content == content);
      RC_ASSERT(reply.calls.size() == calls.size() && !reply.cut_off);
      for (size_t index = 0; index < calls.size(); ++index) {
        RC_ASSERT(reply.calls[index].first == "f");
        const auto spelled = [&](const Json& value) {
          return format == Gemma4 ? text::gemma_literal(value) : value.dump();  // Gemma sorts the keys
        };
        RC_ASSERT(spelled(Json::parse(reply.calls[index].second)) == spelled(calls[index]));
      }
    }
  }));
}

TEST(ReplyParser, AnyTextGivesTheSameHoweverItIsCut) {
  EXPECT_TRUE(rc::check([] {
    for (const CallFormat format : kFormats) {
      std::vector<std::string> words = {thinking(format),
                                        thought_over(format),
                                        "'",
                                        ",",
                                        ":",
                                        "[",
                                        ")",
                                        "u",
                                        "\n",
                                        " ",
                                        std::string(250, '\n'),
                                        "\xE2\x82",
                                        "\xAC",
                                        "\xFF",
                                        "{",
                                        "}",
                                        "\"",
                                        "\\",
                                        ";",
                                        "<",
                                        "<|python_tag|>",
                                        "@",
                                        "@",
                                        "@",
                                        {'\0'}};
      const std::string sample = written(format, "f", {{"text", "@"}, {"either", {{"a", 1}}}, {"unknown", 1}});
      for (int count = 0; count < 10; ++count) {
        const auto at = *rc::gen::resize(100, rc::gen::inRange<size_t>(0, sample.size()));
        words.insert(words.end(), {sample.substr(0, at), sample.substr(at)});
      }
      const std::string text = joined(words);
      const ReplyShape shape = {format, *rc::gen::arbitrary<bool>(), *rc::gen::arbitrary<bool>()};
      const ParsedReply whole = parse_reply(shape, tools(), {text});
      RC_ASSERT(::testing::PrintToString(parse_reply(shape, tools(), cut_anywhere(text))) ==
                ::testing::PrintToString(whole));

      std::string kept = whole.reasoning + whole.content;
      for (const auto& [name, arguments] : whole.calls) kept += name + arguments;
      RC_ASSERT(std::ranges::count(kept, '@') == std::ranges::count(text, '@'));
    }
  }));
}

// Each would take minutes if the parser went back over what it holds.
TEST(ReplyParser, LongRepliesTakeLinearTime) {
  for (const auto& [format, start, unit] : std::vector<std::tuple<CallFormat, std::string, std::string>>{
           {Qwen3, "", "\n"},
           {Qwen3, R"(<tool_call>{"arguments": {"a": ")", "x"},
           {Qwen3, "", R"(<tool_call>{"arguments": ")"},
           {Qwen3Coder, "<function=f><parameter=either>{", "\n"},
           {Gemma4, "<|tool_call>call:f{list:", "["},
           {Gemma4, R"(<|tool_call>call:f{text:<|"|>)", "<|"},
           {Lfm2, "<|tool_call_start|>[f(text='", "' "},
           {Harmony, "<|channel|>final<|message|>", "<|end|> "},
           {Glm, "<tool_call>f<arg_key>text</arg_key><arg_value>", "</arg_value>"}}) {
    std::vector<std::string> parts(300'000 / unit.size(), unit);
    parts[0] = start;
    const ParsedReply reply = parse_reply({format}, tools(), parts);
    EXPECT_GT((reply.calls.empty() ? reply.content : reply.calls[0].second).size(), 299'000);
  }
}

}  // namespace
}  // namespace ferrule
