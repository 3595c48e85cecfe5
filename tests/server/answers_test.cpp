#include "server/rig.h"

namespace ferrule::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::Pair;
using Answers = ServerTest;
using Streams = ServerTest;

// The fields for one tool, f, in the route's layout.
std::string with_tool(std::string_view route, std::string_view more = "") {
  constexpr const char* kSchema = R"({"type":"object","properties":{"n":{"type":"integer"},"s":{"type":"string"}}})";
  const std::string tool = format_text(R"({{"name":"f","parameters":{0},"input_schema":{0}}})", kSchema);
  return format_text(R"({{{}"thinking":{{"type":"adaptive"}},"tools":[{}]}})", more,
                     route == kChat ? R"({"type":"function","function":)" + tool + "}" : tool);
}

std::string pick(std::string_view route, const char* chat, const char* responses, const char* messages) {
  return route == kResponses ? responses : route == kMessages ? messages : chat;
}

// Repeats are left out.
std::string types_of(const HttpReply& reply) {
  std::string types;
  for (const Json& event : events_of(reply.body)) {
    std::string type = event.at("type").get<std::string>() + ' ';
    if (type.starts_with("response.")) type.erase(0, type.find('.') + 1);
    if (!types.ends_with(type)) types += type;
  }
  return types;
}

const std::string kQwenCall = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1, \"s\": \"é\"}}\n</tool_call>";

TEST_F(Answers, CarryEveryCallFormatThroughEveryApi) {
  const std::pair<CallFormat, std::string> formats[] = {
      {CallFormat::Qwen3, kQwenCall},
      {CallFormat::Qwen3Coder,
       "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n<parameter=s>\né\n</parameter>\n</function>\n"
       "</tool_call>"},
      {CallFormat::Llama3, R"({"name": "f", "parameters": {"n": 1, "s": "é"}})"},
      {CallFormat::MiniMax,
       R"(<minimax:tool_call><invoke name="f"><parameter name="n">1</parameter><parameter name="s">é</parameter>)"
       "</invoke></minimax:tool_call>"},
      {CallFormat::Glm,
       "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value><arg_key>s</arg_key><arg_value>é</arg_value>"
       "</tool_call>"}};
  for (const auto& [format, call] : formats) {
    const bool is_alone = format == CallFormat::Llama3;
    pool_.use_call_format(format);
    pool_.say(is_alone ? call : "<think>\nWhy?\n</think>\n\nSo.\n" + call + "\n" + call);
    for (const char* route : kChatRoutes) {
      for (const bool stream : {false, true}) {
        SCOPED_TRACE(format_text("{} {} {}", call_format_name(format), route, stream));
        const Answer answer = ask(route, with_tool(route), stream);
        EXPECT_EQ(answer.reasoning, is_alone ? "" : "Why?");
        EXPECT_EQ(answer.content.substr(0, answer.content.find('\n')), is_alone ? "" : "So.");
        EXPECT_EQ(answer.ending, pick(route, "tool_calls", "completed", "tool_use"));
        EXPECT_EQ(answer.calls.size(), is_alone ? 1 : 2);
        for (const auto& [name, arguments] : answer.calls) {
          EXPECT_EQ(name + json_text(json(arguments)), R"(f{"n":1,"s":"é"})");
        }
      }
    }
  }
}

TEST_F(Answers, HaveOneCallIfParallelCallsAreOff) {
  pool_.say(kQwenCall + "\n" + kQwenCall);
  for (const char* route : kChatRoutes) {
    const char* off = route == kMessages ? R"("tool_choice":{"disable_parallel_tool_use":true},)"  //
                                         : R"("parallel_tool_calls":false,)";
    const Answer answer = ask(route, with_tool(route, off), true);
    EXPECT_EQ(answer.calls.size(), 1);
    EXPECT_EQ(answer.ending, pick(route, "tool_calls", "completed", "tool_use"));
  }
}

TEST_F(Answers, DoNotPassOffABrokenCallAsFinished) {
  pool_.say(kQwenCall.substr(0, kQwenCall.find("\"s\"")));
  for (const char* route : kChatRoutes) {
    EXPECT_EQ(ask(route, with_tool(route)).ending, pick(route, "length", "incomplete", "max_tokens"));
  }
}

TEST_F(Answers, MapCustomAndNamespacedToolsOfResponses) {
  pool_.say(R"(<tool_call>{"name": "patch", "arguments": {"input": "a\nb"}}</tool_call>)"
            R"(<tool_call>{"name": "mcp__find", "arguments": {}}</tool_call>)");
  const Json output = json(post(kResponses, request_for(kResponses, R"({"tools": [{"type": "web_search"},
      {"type": "custom", "name": "patch"}, {"type": "namespace", "name": "mcp", "tools": [{"name": "find"}]}]})"))
                               .body)["output"];
  EXPECT_THAT(pool_.last_prompt(), HasSubstr("[tools patch,mcp__find]"));
  EXPECT_EQ(output.at(0).at("type"), "custom_tool_call");
  EXPECT_EQ(output.at(0).at("input"), "a\nb");
  EXPECT_EQ(output.at(1).at("namespace"), "mcp");
  EXPECT_EQ(output.at(1).at("name"), "find");
}

TEST_F(Answers, StopAtAStringInTheContentOnly) {
  pool_.say("<think>END</think>one EN two END three");
  for (const bool stream : {false, true}) {
    const Answer answer = ask(kMessages, R"({"stop_sequences": ["END"], "thinking": {"type": "enabled"}})", stream);
    EXPECT_EQ(answer.reasoning, "END");
    EXPECT_EQ(answer.content, "one EN two ");
    EXPECT_EQ(answer.ending, "stop_sequence");
  }
  EXPECT_EQ(ask(kCompletions, R"({"stop": "three!"})", true).content, "<think>END</think>one EN two END three");
}

TEST_F(Answers, CountTokensInEachApisWay) {
  pool_.say("<think>12</think>34");
  const Json chat = ask(kChat, R"({"n": 2})", true).usage;
  const auto prompt = static_cast<int>(pool_.last_prompt().size());
  EXPECT_EQ(chat["prompt_tokens"], prompt);
  EXPECT_EQ(chat["completion_tokens"], 2 * 20);
  EXPECT_EQ(chat["total_tokens"], prompt + 40);
  EXPECT_EQ(chat["prompt_tokens_details"]["cached_tokens"], 3);
  EXPECT_EQ(chat["completion_tokens_details"]["reasoning_tokens"], 2 * 11);  // from the end of the opening tag
  EXPECT_EQ(ask(kResponses, "{}", true).usage["total_tokens"], prompt + 20);
  const Json messages = ask(kMessages, R"({"thinking": {"type": "enabled"}})", true).usage;
  EXPECT_EQ(messages["input_tokens"], prompt - 3);
  EXPECT_EQ(messages["cache_read_input_tokens"], 3);
}

TEST_F(Answers, GiveTheBytesOfTokensThatArePartsOfCharacters) {
  pool_.say("é");
  const Json request = request_for(kChat, R"({"logprobs": true, "top_logprobs": 2})");
  const Json scores = json(post(kChat, request).body)["choices"][0]["logprobs"]["content"];
  ASSERT_EQ(scores.size(), 2);
  EXPECT_EQ(scores[1]["bytes"], json("[169]"));
  EXPECT_EQ(scores[1]["logprob"], -0.5);
  EXPECT_EQ(scores[1]["top_logprobs"][1]["token"], "B");
  EXPECT_THAT(post(kCompletions, request_for(kCompletions, R"({"logprobs": 0})")).body,
              HasSubstr(R"("tokens":["bytes:\\xc3","bytes:\\xa9"])"));
}

TEST_F(Answers, CloseTheReasoningAtItsBudget) {
  pool_.change([](Script& script) { script = {.answer = "<think>123456789", .sequel = "Done."}; });
  for (const char* route : kChatRoutes) {
    const Answer answer =
        ask(route, route == kMessages ? R"({"thinking": {"budget_tokens": 5}})" : R"({"thinking_budget": 5, "n": 3})",
            true);
    EXPECT_EQ(answer.reasoning, "1234");
    EXPECT_EQ(answer.content, "Done.");
    EXPECT_EQ(pool_.model.tokenizer->decode(pool_.last_order().request.generated), "<think>1234\n</think>\n\n");
  }
}

TEST_F(Answers, TakeAnyLength) {
  EXPECT_EQ(ask(kChat, R"({"max_tokens": 1e30})").content, "Hello.");
  EXPECT_EQ(ask(kChat, R"({"max_tokens": -1})").content, "Hello.");
  EXPECT_EQ(ask(kChat, R"({"max_tokens": 9, "max_completion_tokens": 2})").content, "He");
  EXPECT_EQ(ask(kMessages, R"({"max_tokens": 0})").content, "");
  EXPECT_THAT(json_text(ask(kChat, R"({"max_tokens": "many"})").error), Not(HasSubstr("max_tokens")));
}

TEST_F(Answers, HaveTheirOwnSeedUnlessOneIsGiven) {
  const auto seed = [&](const char* fields) { return ask(kChat, fields), pool_.last_order().request.sampling.seed; };
  EXPECT_NE(seed("{}"), seed("{}"));
  EXPECT_EQ(seed(R"({"seed": 7})"), 7);
  EXPECT_NE(seed(R"({"seed": 7, "n": 2})"), 7);
  EXPECT_EQ(seed(R"({"seed": 7, "n": 2})"), seed(R"({"seed": 7, "n": 2})"));
}

TEST_F(Streams, FollowEachApisOrderOfEvents) {
  pool_.say("<think>Why?</think>So." + kQwenCall);
  const HttpReply responses = post(kResponses, request_for(kResponses, with_tool(kResponses), true));
  EXPECT_EQ(types_of(responses),
            "created in_progress output_item.added reasoning_summary_part.added reasoning_summary_text.delta "
            "reasoning_summary_text.done reasoning_summary_part.done output_item.done output_item.added "
            "content_part.added output_text.delta output_text.done content_part.done output_item.done "
            "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed ");
  int sequence = 0;
  for (const Json& event : events_of(responses.body)) EXPECT_EQ(event["sequence_number"], sequence++);

  const std::string block = "content_block_start content_block_delta content_block_stop ";
  EXPECT_EQ(types_of(post(kMessages, request_for(kMessages, with_tool(kMessages), true))),
            "message_start " + block + block + block + "message_delta message_stop ");

  const HttpReply chat = post(kChat, request_for(kChat, with_tool(kChat), true));
  const std::vector<Json> chunks = events_of(chat.body);
  for (const Json& chunk : chunks) EXPECT_EQ(chunk["id"], chunks.front()["id"]);
  EXPECT_EQ(chunks.front()["choices"][0]["delta"]["role"], "assistant");
  EXPECT_EQ(chunks.back()["choices"], Json::array());
  EXPECT_TRUE(chat.body.ends_with("data: [DONE]\n\n"));
}

TEST_F(Streams, KeepAliveWhileQueuedAndWhileTextIsHeldBack) {
  options_.keep_alive_seconds = 0.005;
  options_.limits.acceptance_seconds = 0;
  for (const char* route : kChatRoutes) {
    const std::string sign = pick(route, R"("delta":{"content":""})", "event: response.in_progress", "ping");
    pool_.change([](Script& script) { script = {.answer = "@" + kQwenCall, .accepts = false, .pause_after = 9}; });
    Client client(port());
    client.request("POST", route, json_text(request_for(route, with_tool(route), true)));
    ASSERT_TRUE(client.wait_for(sign, 4));
    pool_.change([](Script& script) { script.accepts = true; });
    ASSERT_TRUE(client.wait_for("@"));
    ASSERT_TRUE(client.wait_for(sign, 12));
    pool_.change([](Script& script) { script.pause_after = SIZE_MAX; });
    EXPECT_THAT(read_answer(route, client.reply()).calls, ElementsAre(Pair("f", HasSubstr("é"))));
  }
}

TEST_F(Streams, KeepAliveWithCommentsIfAsked) {
  options_.keep_alive_seconds = 0.005;
  options_.keep_alive = server::HttpOptions::KeepAlive::Comment;
  pool_.change([](Script& script) { script.pause_after = 0; });
  Client client(port());
  client.request("POST", kChat, json_text(request_for(kChat, "{}", true)));
  EXPECT_TRUE(client.wait_for(": keep-alive\n\n", 2));
}

TEST_F(Streams, ReportAFailureInTheirOwnShape) {
  pool_.change([](Script& script) {
    script = {.pause_after = 3, .failure = ServeError(ServeError::Kind::Failed, "the worker died")};
  });
  for (const char* route : kChatRoutes) {
    const Answer answer = ask(route, "{}", true);
    EXPECT_EQ(answer.content, "Hel");
    EXPECT_EQ(answer.error["message"], "the worker died");
    EXPECT_EQ(post(route, request_for(route)).status, 500);
  }
}

TEST_F(Streams, ReportALateOverflowInTheirOwnShape) {
  options_.limits.acceptance_seconds = 0;
  const std::string text(ScriptedPool::kContext, 'x');
  const std::string fields = format_text(R"({{"input":"{0}","messages":[{{"role":"user","content":"{0}"}}]}})", text);
  for (const char* route : kChatRoutes) {
    pool_.change([](Script& script) { script.accepts = false; });
    Client client(port());
    client.request("POST", route, json_text(request_for(route, fields, true)));
    ASSERT_TRUE(client.wait_for("data: "));
    pool_.change([](Script& script) { script.accepts = true; });
    EXPECT_THAT(json_text(read_answer(route, client.reply()).error),
                HasSubstr(route == kMessages ? " tokens > 4096 maximum" : "context_length_exceeded"));
  }
}

TEST_F(Answers, AreCancelledWhenTheClientLeaves) {
  for (const bool queued : {false, true}) {
    pool_.change([&](Script& script) { script = {.accepts = !queued, .pause_after = 0}; });
    for (const auto& [route, stream] : {std::pair(kChat, false), {kChat, true}, {"/v1/embeddings", false}}) {
      {
        const Client client(port());
        client.request("POST", route, json_text(request_for(route, "{}", stream)));
        pool_.await_tickets(1);
      }
      EXPECT_NO_THROW(pool_.await_tickets(0));
    }
  }
}

TEST_F(Answers, EndWithAnErrorWhenTheServerStops) {
  pool_.change([](Script& script) { script.pause_after = 1; });
  Client whole(port());
  Client streamed(port());
  const Client idle(port());
  whole.request("POST", kChat, json_text(request_for(kChat)));
  streamed.request("POST", kMessages, json_text(request_for(kMessages, "{}", true)));
  pool_.await_tickets(2);
  ASSERT_TRUE(streamed.wait_for("text_delta"));
  server_.reset();
  EXPECT_EQ(whole.reply().status, 503);
  EXPECT_EQ(read_answer(kMessages, streamed.reply()).error["type"], "overloaded_error");
}

TEST_F(Answers, GiveTheFiguresOfAModelThatDoesNotFit) {
  ServeError error(ServeError::Kind::DoesNotFit, "it does not fit");
  error.needed_bytes = 9;
  error.available_bytes = 8;
  pool_.change([&](Script& script) { script = {.pause_after = 0, .failure = error}; });
  const HttpReply reply = post(kChat, request_for(kChat));
  EXPECT_EQ(reply.status, 507);
  EXPECT_THAT(reply.body, HasSubstr(R"("needed_bytes":9,"available_bytes":8)"));
}

}  // namespace
}  // namespace ferrule::testing
