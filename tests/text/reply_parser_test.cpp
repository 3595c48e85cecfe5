#include "text/reply_parser.h"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "parsed_reply.h"
#include "support/expect_error.h"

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

constexpr std::array kFormats = {Qwen3, Qwen3Coder, Llama3, MiniMax, Glm, Mistral, MistralList, DeepSeek3, DeepSeek31};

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
  return joined({"a", " ", "\n", "\"", "\\", "<", ">", "{", "}", "é", "😀", "\t", "\x01", "</parameter>x",
                 "</arg_value>x", "<think>", "12", "null", "<tool_call>x"});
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

TEST(ReplyParser, WholeCallsThatEndOpenReasoningCount) {
  for (const CallFormat format : {Qwen3, Qwen3Coder, MiniMax, Glm, Mistral, MistralList, DeepSeek3, DeepSeek31}) {
    const std::string one = written(format, "now", Json::object());
    EXPECT_EQ(parse({format}, "<think>Not " + one + ", but:\n\n" + one + '\n' + one + '\n'),
              (ParsedReply{.reasoning = "Not " + one + ", but:", .calls = {{"now", "{}"}, {"now", "{}"}}}));
    const std::string other = written(format, "f", {{"text", "so far"}});
    for (const std::string& thought : {one + " perhaps", other.substr(0, other.find(" far"))})
      EXPECT_EQ(parse({format}, "<think>" + thought), ParsedReply{.reasoning = thought});
  }
}

TEST(ReplyParser, WhatIsNotACallStaysAsItIs) {
  for (const CallFormat format : kFormats) {
    for (const std::string text :
         {"a <tool_ca", "Use \n<tool_call> and </tool_call> for that.", "<tool_call>\n{\"name\": 1}\n</tool_call>",
          "<tool_call>{\"name\": \"f\" oops}</tool_call>", R"({"name": "Ann", "parameters": {}})", "{\"a\": 1}\n",
          R"({"name": "f", "age": 3})", "<function=other>\n</function>", "<minimax:tool_call>\n<invoke name=f>",
          "<|python_tag|>print(1)", R"(Say {"name": "f", "parameters": {}})", " \n"}) {
      EXPECT_EQ(parse({format}, text), ParsedReply{.content = text});
    }
    const std::string text = written(format, "f", {{"count", 1}});
    EXPECT_EQ(parse_reply({format}, Json::array(), {text}), ParsedReply{.content = text});
    EXPECT_EQ(parse({format}, "<think>" + text + "</think>"), ParsedReply{.reasoning = text});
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
      std::string text = "<think>\n" + reasoning + "\n</think>\n\n" + content;
      std::vector<Json> calls(*rc::gen::element(1, 2, 3));
      for (Json& arguments : calls) {
        arguments = {{"text", awkward_text()},
                     {"count", *rc::gen::arbitrary<int64_t>()},
                     {"flag", *rc::gen::arbitrary<bool>()},
                     {"list", {awkward_text(), 0.5, Json::object()}},
                     {"maybe", nullptr},
                     {"either", {{"k", awkward_text()}}}};
        for (int left_out = *rc::gen::element(0, 2, 6); left_out > 0; --left_out) arguments.erase(arguments.begin());
        text += '\n' + written(format, "f", arguments);
      }
      const ParsedReply reply = parse_reply({format}, tools(), cut_anywhere(text));
      RC_ASSERT(reply.reasoning == reasoning);
      RC_ASSERT(reply.content == content);
      RC_ASSERT(reply.calls.size() == calls.size() && !reply.cut_off);
      for (size_t index = 0; index < calls.size(); ++index) {
        RC_ASSERT(reply.calls[index].first == "f");
        RC_ASSERT(Json::parse(reply.calls[index].second).dump() == calls[index].dump());
      }
    }
  }));
}

TEST(ReplyParser, AnyTextGivesTheSameHoweverItIsCut) {
  EXPECT_TRUE(rc::check([] {
    for (const CallFormat format : kFormats) {
      std::vector<std::string> words = {
          "<think>", "</think>", "\n", " ", std::string(250, '\n'), "\xE2\x82", "\xAC", "\xFF", "{",   "}",
          "\"",      "\\",       ";",  "<", "<|python_tag|>",       "@",        "@",    "@",    {'\0'}};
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
           {Glm, "<tool_call>f<arg_key>text</arg_key><arg_value>", "</arg_value>"}}) {
    std::vector<std::string> parts(300'000 / unit.size(), unit);
    parts[0] = start;
    const ParsedReply reply = parse_reply({format}, tools(), parts);
    EXPECT_GT((reply.calls.empty() ? reply.content : reply.calls[0].second).size(), 299'000);
  }
}

}  // namespace
}  // namespace ferrule
