#include <rapidcheck.h>

#include <random>

#include "server/rig.h"
#include "server/stop_strings.h"

namespace ferrule::testing {
namespace {

using ::testing::EndsWith;
using ::testing::HasSubstr;
using Prompts = ServerTest;
using Requests = ServerTest;

// The same conversation, as each API's agents send it.
constexpr const char* kChatHistory = R"({"model": "org/m", "temperature": 0.5, "seed": 1, "n": 1, "stop": ["zz"],
  "logprobs": true, "top_logprobs": 1, "logit_bias": {"5": 1}, "max_tokens": 50, "unknown": {"a": [1]}, "top_p": null,
  "chat_template_kwargs": {"enable_thinking": true}, "response_format": {"type": "text"}, "tool_choice": "auto",
  "tools": [{"type": "function", "function": {"name": "f", "description": "d", "parameters": {"type": "object"}}}],
  "messages": [{"role": "system", "content": "A"}, {"role": "developer", "content": [{"type": "text", "text": "B"}]},
    {"role": "user", "content": [{"type": "text", "text": "C"}, {"type": "text", "text": "D"}]},
    {"role": "assistant", "content": "E", "reasoning_content": "R",
     "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"k\":1}"}}]},
    {"role": "tool", "tool_call_id": "1", "content": "result"}, {"role": "user", "content": "F"}]})";
constexpr const char* kResponsesHistory = R"({"instructions": "A", "store": false, "parallel_tool_calls": false,
  "include": ["reasoning.encrypted_content"], "prompt_cache_key": "x", "reasoning": {"summary": "auto"},
  "text": {"verbosity": "low", "format": {"type": "text"}}, "max_output_tokens": 50, "previous_response_id": null,
  "tools": [{"type": "function", "name": "f", "strict": false, "parameters": {"type": "object"}}, {"type": "web_search"}],
  "input": [{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "B"}]},
    {"role": "user", "content": [{"type": "input_text", "text": "C"}, {"type": "input_text", "text": "D"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "R"}], "content": null},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "E"}]},
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"k\":1}"},
    {"type": "function_call_output", "call_id": "1", "output": "result"}, {"role": "user", "content": "F"}]})";
constexpr const char* kMessagesHistory = R"({"max_tokens": 32000, "thinking": {"type": "enabled", "budget_tokens": 999},
  "system": [{"type": "text", "text": "x-anthropic-billing-header: cc_version=2; cch=91a;"},
             {"type": "text", "text": "A\n\nB", "cache_control": {"type": "ephemeral"}}],
  "tools": [{"name": "f", "input_schema": {"type": "object"}}], "tool_choice": {"type": "auto"},
  "metadata": {"user_id": "u"}, "stop_sequences": ["zz"],
  "messages": [{"role": "user", "content": [{"type": "text", "text": "C"}, {"type": "text", "text": "D"}]},
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "R", "signature": "s"},
      {"type": "text", "text": "E"}, {"type": "tool_use", "id": "1", "name": "f", "input": {"k": 1}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "result"}]},
      {"type": "text", "text": "F"}]}]})";
constexpr std::array kHistories = {std::pair(kChat, kChatHistory), std::pair(kResponses, kResponsesHistory),
                                   std::pair(kMessages, kMessagesHistory)};

TEST_F(Prompts, AreTheSameThroughEveryApi) {
  for (const auto& [route, history] : kHistories) {
    EXPECT_EQ(prompt_of(route, history),
              "[tools f][system]A\n\nB[user]C\nD[assistant](R)Ef{\"k\": 1}[tool f]result[user]F[assistant]");
  }
  const Json count = json(post("/v1/messages/count_tokens?beta=true", json(kMessagesHistory)).body);
  EXPECT_EQ(count["input_tokens"], pool_.last_order().request.prompt.size());
}

TEST_F(Prompts, SpellOutToolsForATemplateWithoutThem) {
  pool_.use_call_format(CallFormat::None);
  pool_.say(R"(<tool_call>{"name": "f", "arguments": {}}</tool_call>)");
  EXPECT_EQ(ask(kChat, kChatHistory).calls.size(), 1);
  EXPECT_THAT(pool_.last_prompt(), HasSubstr("[system]A\n\nB\n\nYou can use these tools:\n{\"name\":\"f\""));
  EXPECT_THAT(pool_.last_prompt(), HasSubstr("</tool_call>[user]<tool_response>\nresult\n</tool_response>"));
}

TEST_F(Prompts, ShortenToolResults) {
  pool_.model.max_tool_result_tokens = 3;
  EXPECT_THAT(prompt_of(kChat, kChatHistory), HasSubstr("[tool f]res\n[Cut to the first 3 of 6 tokens.][user]"));
}

TEST_F(Prompts, KeepBrokenArgumentsInTheHistory) {
  EXPECT_THAT(prompt_of(kResponses, R"({"input": [{"type": "function_call", "name": "f", "arguments": "{1"}]})"),
              HasSubstr(R"(f{"arguments": "{1"})"));
}

TEST_F(Prompts, GiveALateSystemMessageToTheUserIfTheTemplateWillNotShowIt) {
  const char* late = R"({"messages": [{"role": "user", "content": "A"}, {"role": "developer", "content": "B"}]})";
  EXPECT_EQ(prompt_of(kChat, late), "[user]A[system]B[assistant]");
  for (const std::string reaction : {"", "{{ raise_exception('no') }}"}) {
    pool_.set_template("{% for m in messages %}{% if m.role == 'system' %}" + reaction +
                       "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}");
    EXPECT_EQ(prompt_of(kChat, late), "[user]A[user]B");
  }
}

TEST_F(Prompts, HaveANoteInPlaceOfWhatTheModelCannotSee) {
  const std::string note = "[An image was here, which the model cannot see.]";
  const std::pair<const char*, const char*> histories[] = {
      {kChat,
       R"({"messages": [{"role": "user", "content": [{"type": "image_url"}]}, {"role": "tool", "content": [{"type": "image_url"}]}]})"},
      {kResponses,
       R"({"input": [{"role": "user", "content": [{"type": "input_image"}]}, {"type": "function_call_output", "output": [{"type": "input_image"}]}]})"},
      {kMessages, R"({"messages": [{"role": "user", "content": [{"type": "image"}]},
          {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "image"}]}]}]})"}};
  for (const auto& [route, history] : histories)
    EXPECT_THAT(prompt_of(route, history), HasSubstr("[user]" + note + "[tool]" + note + "[assistant]"));
  EXPECT_THAT(prompt_of(kMessages, R"({"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [
      {"type": "tool_reference", "tool_name": "g"}, {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}},
      {"type": "search_result", "source": "S", "title": "U", "content": [{"type": "text", "text": "half \ud83d, whole \ud83d\ude00 \\ud83d"}]}]}]}]})"),
              HasSubstr("[tool][The tool g can now be used.]\nT\nD\nU\nS\nhalf \xEF\xBF\xBD, whole 😀 \\ud83d["));
}

TEST_F(Prompts, TakeTheOlderFunctionCallsAndResultsInJson) {
  EXPECT_EQ(
      prompt_of(
          kChat,
          R"({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
                                              {"role": "function", "content": {"r":1}}]})"),
      R"([user]Q[assistant]f{}[tool f]{"r": 1}[assistant])");
}

TEST_F(Prompts, ShowTheToolsThatAreAllowedAndAdded) {
  EXPECT_THAT(prompt_of(kChat, R"({"tools": [{"function": {"name": "f"}}, {"function": {"name": "g"}}],
      "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [{"function": {"name": "g"}}]}}})"),
              HasSubstr("[tools g]"));
  EXPECT_THAT(
      prompt_of(
          kResponses,
          R"({"tools": [{"name": "f"}, {"name": "g"}], "tool_choice": {"type": "allowed_tools", "tools": [{"name": "g"}, {"name": "h"}]},
      "input": [{"type": "additional_tools", "role": "developer", "tools": [{"name": "h"}]}, {"role": "user", "content": "Q"}]})"),
      HasSubstr("[tools g,h][user]Q"));
  EXPECT_THAT(prompt_of(kMessages, R"({"tools": [{"name": "f"}, {"name": "g"}], "messages": [
      {"role": "system", "clear_at": "next_user_message", "content": "Gone"}, {"role": "user", "content": "Q"}, {"role": "system", "content": [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "h"}}}]}]})"),
              HasSubstr("[tools g,h][user]Q[assistant]"));
}

TEST_F(Prompts, TakeThinkingFromTheRequestThenTheSettingsThenTheApi) {
  EXPECT_THAT(prompt_of(kChat, R"({"reasoning_effort": "none"})"), EndsWith("</think>"));
  EXPECT_THAT(prompt_of(kResponses, R"({"reasoning": {"effort": "low"}})"), EndsWith("[assistantlow]"));
  EXPECT_THAT(prompt_of(kMessages, "{}"), EndsWith("</think>"));
  pool_.model.template_arguments = R"({"enable_thinking": true, "mood": "!"})";
  EXPECT_THAT(prompt_of(kMessages, "{}"), EndsWith("[assistant!]"));
  EXPECT_THAT(prompt_of(kMessages, R"({"thinking": {"type": "disabled"}})"), EndsWith("</think>"));
  EXPECT_THAT(prompt_of(kChat, R"({"chat_template_kwargs": {"mood": "?"}})"), EndsWith("[assistant?]"));
  pool_.set_template("{{ messages[0].content }}<think>");
  EXPECT_EQ(prompt_of(kChat, R"({"enable_thinking": false})"), "Hi<think>\n</think>\n\n");
}

TEST_F(Prompts, EndInAPrefill) {
  const auto ending_in = [](const char* message) {
    return format_text(R"({{"continue_final_message": true, "thinking": {{"type": "adaptive"}},
        "messages": [{{"role": "user", "content": "Hi"}}, {{"role": "assistant", {}}}]}})",
                       message);
  };
  pool_.say(" so</think>on");
  EXPECT_EQ(ask(kMessages, ending_in(R"("content": "And")")).content, " so</think>on");
  EXPECT_EQ(pool_.last_prompt(), "[user]Hi[assistant]And");
  pool_.set_template("{{ messages[0].content }}<think>\n");
  EXPECT_EQ(prompt_of(kChat, ending_in(R"("content": "And")")), "Hi<think>\n\n</think>\n\nAnd");
  EXPECT_EQ(ask(kChat, ending_in(R"("reasoning_content": "And")")).reasoning, " so");
  EXPECT_EQ(pool_.last_prompt(), "Hi<think>\nAnd");
}

TEST_F(Requests, MayUseTheNamesOfLlamaCpp) {
  ask(kChat, R"({"grammar": "root ::= \"yes\"", "n_predict": 7, "max_tokens": null, "repeat_penalty": 1.5})");
  EXPECT_THAT(pool_.last_order().grammar, HasSubstr(R"(root ::= "yes")"));
  EXPECT_EQ(pool_.last_order().request.max_tokens, 7);
  EXPECT_EQ(pool_.last_order().request.sampling.repetition_penalty, 1.5);
  for (const char* request : {R"({"json_schema": {"const": "yes"}})",
                              R"({"response_format": {"type": "json_object", "schema": {"const": "yes"}}})"}) {
    ask(kChat, request);
    EXPECT_THAT(pool_.last_order().grammar, HasSubstr("yes"));
  }
}

TEST_F(Requests, AreRefusedByTheNameOfWhatCannotBeHonoured) {
  const std::tuple<const char*, const char*, const char*> cases[] = {
      {kChat, R"({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]})", "image_url"},
      {kChat, R"({"messages": [{"role": "wizard"}]})", "messages[0].role"},
      {kChat, R"({"messages": []})", "no messages"},
      {kChat, R"({"modalities": ["audio"]})", "modalities"},
      {kChat, R"({"functions": [{}]})", "functions"},
      {kChat, R"({"n": 129})", "from 1 to 128"},
      {kChat, R"({"temperature": -1})", "temperature"},
      {kChat, R"({"logit_bias": {"261": 1}})", "logit_bias"},
      {kChat, R"({"tool_choice": "required"})", "no tools"},
      {kChat, R"({"tool_choice": {"function": {"name": "g"}}})", "not among"},
      {kChat, R"({"guided_regex": "a", "response_format": {"type": "json_object"}})", "more than one"},
      {kCompletions, R"({"suffix": "x"})", "suffix"},
      {kCompletions, R"({"best_of": 2})", "best_of"},
      {kCompletions, R"({"prompt": [1, 261]})", "from 0 to 260"},
      {kResponses, R"({"previous_response_id": "resp_1"})", "previous_response_id"},
      {kResponses, R"({"input": [{"role": "user", "content": [{"type": "input_image"}]}]})", "input_image"},
      {kMessages, R"({"messages": [{"role": "user", "content": [{"type": "document"}]}]})", "document"},
      {kMessages, R"({"tools": [{"type": "web_search_20250305", "name": "s"}]})", "web_search_20250305"},
      {"/v1/embeddings", R"({"dimensions": 4})", "at most 3"},
  };
  for (const auto& [route, fields, name] : cases) {
    const HttpReply reply = post(route, request_for(route, fields, true));
    EXPECT_EQ(reply.status, 400) << fields;
    EXPECT_THAT(reply.body, HasSubstr(name));
  }
}

TEST_F(Requests, ThatArePlainlyTooLongNeverReachThePool) {
  pool_.change([](Script& script) { script.max_tickets = 0; });
  const std::string fields = R"({"input": ")" + std::string(1'000'000, 'x') + "\"}";
  for (const bool stream : {false, true}) {
    const HttpReply reply = post(kResponses, request_for(kResponses, fields, stream));
    EXPECT_EQ(reply.status, stream ? 200 : 400);
    EXPECT_THAT(reply.body, HasSubstr("is 4096 tokens. However, your messages resulted in 1000000 tokens"));
  }
}

TEST_F(Requests, NameModelsWithSlashes) {
  EXPECT_EQ(json(get("/v1/models").body)["data"].size(), 3);
  EXPECT_EQ(json(get("/v1/models/org/m:fast").body)["created_at"], "1970-01-02T00:00:00Z");
  EXPECT_EQ(post("/v1/models/org/m/load", Json::object()).status, 200);
  EXPECT_EQ(post("/v1/models/org%2Fm/unload", Json::object()).status, 200);
  EXPECT_EQ(post("/v1/models/org/../load", Json::object()).status, 404);
}

void collect_values(Json& value, std::vector<Json*>& values) {
  values.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& child : value) collect_values(child, values);
}

std::string mutated(Json request, std::mt19937_64& draw) {
  static const Json oddities = json(R"([null, true, false, -1, 0, 2, 0.5, 1e300, 18446744073709551615, "", "\u0000",
      "none", "required", "assistant", "tool", "json_schema", "json_object", "custom", "namespace", "<think>", [], [[]],
      [null], [-1], [[1, 2], "a"], {}, {"type": null}, {"$ref": "#"}, {"name": "f", "strict": true}])");
  for (int changes = 1 + static_cast<int>(draw() % 3); changes > 0; --changes) {
    std::vector<Json*> values;
    collect_values(request, values);
    Json replacement = draw() % 3 == 0 ? *values[draw() % values.size()] : oddities[draw() % oddities.size()];
    *values[draw() % values.size()] = std::move(replacement);
  }
  std::string text = json_text(request);
  if (draw() % 10 == 0) text[draw() % text.size()] = static_cast<char>(draw());
  return text;
}

TEST_F(Requests, GetAWellFormedAnswerOrErrorHoweverTheyAreMutated) {
  pool_.say(R"(<think>a</think>b<tool_call>{"name": "f", "arguments": {"k": 1}}</tool_call>)");
  std::vector<std::pair<const char*, const char*>> seeds(kHistories.begin(), kHistories.end());
  seeds.emplace_back(kCompletions, R"({"prompt": ["a", [1, 2]], "n": 2, "echo": true, "guided_choice": ["a", "b"]})");
  EXPECT_TRUE(rc::check([&](uint64_t seed) {
    std::mt19937_64 draw(seed);
    for (int round = 0; round < 20; ++round) {
      const auto [route, fields] = seeds[draw() % seeds.size()];
      const std::string body = mutated(request_for(route, fields, draw() % 2 == 0), draw);
      RC_LOG() << route << ' ' << body << '\n';
      Client client(port());
      client.request("POST", route, body);
      const HttpReply reply = client.reply();
      RC_ASSERT(reply.status == 200 || reply.status == 400 || reply.status == 404);
      RC_ASSERT(read_answer(route, reply).error.is_null() == (reply.status == 200));
    }
  }));
}

TEST(StopStrings, LetTheSameTextThroughHoweverItIsCut) {
  const auto words = rc::gen::nonEmpty(rc::gen::container<std::string>(rc::gen::elementOf(std::string("abc"))));
  EXPECT_TRUE(rc::check([&] {
    const auto stops = *rc::gen::container<std::vector<std::string>>(3, rc::gen::resize(5, words));
    const auto pieces = *rc::gen::container<std::vector<std::string>>(rc::gen::resize(4, words));
    server::StopStrings filter(stops);
    std::string passed;
    std::string text;
    for (const std::string& piece : pieces) {
      passed += filter.push(piece);
      text += piece;
    }
    std::string expected;
    size_t longest = 0;
    for (size_t at = 0; at < text.size() && longest == 0; ++at) {
      expected += text[at];
      for (const std::string& stop : stops) longest = std::max(longest, expected.ends_with(stop) ? stop.size() : 0);
    }
    RC_ASSERT(passed + filter.flush() == expected.substr(0, expected.size() - longest));
    RC_ASSERT(filter.found().value_or("").size() == longest);
  }));
}

}  // namespace
}  // namespace ferrule::testing
