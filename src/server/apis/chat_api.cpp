// POST /v1/chat/completions.
#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/apis/openai.h"
#include "server/routes.h"
#include "text/chat/messages.h"
#include "text/chat_template.h"
#include "text/json_values.h"

namespace ferrule::server {
namespace {

ToolCall read_call(const Fields& function, std::string id) {
  const bool is_parsed = function.has("arguments") && !function.is_text("arguments");
  return {std::move(id), function.text("name"),
          is_parsed ? json_text(function.required("arguments")) : function.text_or("arguments")};
}

std::string read_role(const Fields& fields) {
  const std::string& role = fields.text("role");
  try {
    return text::standard_role(role);
  } catch (const InputError&) {
    return fields.one_of("role", {"user", "assistant", "system", "developer", "tool"});  // which refuses it by its path
  }
}

ChatMessage read_message(const Fields& fields, bool is_last) {
  ChatMessage message{
      .role = read_role(fields), .call_id = fields.text_or("tool_call_id"), .name = fields.text_or("name")};
  const Json* content = fields.find("content");
  const bool is_json_result = message.role == "tool" && content != nullptr && text::is_json_result(*content);
  message.content = is_json_result ? text::spaced_json(*content)
                                   : read_content(fields, "content", {"text", "refusal"},
                                                  is_last && message.role == "user" ? Unseen::Refused : Unseen::Noted);
  if (fields.has("audio")) append_line(message.content, "[Audio was here, which the model cannot hear.]");
  if (fields.is_text("refusal")) append_line(message.content, fields.text("refusal"));
  for (const char* name : ChatTemplate::kReasoningFields) {
    if (message.reasoning.empty() && fields.is_text(name)) message.reasoning = fields.text(name);
  }
  for (const Fields& call : fields.objects("tool_calls")) {
    if (call.one_of("type", {"function", "custom"}) == "function") {
      message.calls.push_back(read_call(call.object("function"), call.text_or("id")));
    } else {
      const Fields custom = call.object("custom");
      message.calls.push_back({call.text_or("id"), custom.text("name"), json_text({{"input", custom.text("input")}})});
    }
  }
  if (fields.has("function_call")) message.calls.push_back(read_call(fields.object("function_call"), ""));
  return message;
}

void read_tools(const Fields& body, Chat& chat) {
  for (const Fields& tool : body.objects("tools")) {
    tool.one_of("type", {"function"});
    chat.tools.push_back(read_tool(tool.object("function"), "parameters"));
  }
  chat.parallel_calls = body.flag("parallel_tool_calls").value_or(true);
  if (body.has("tool_choice") && !body.is_text("tool_choice")) {
    const Fields choice = body.object("tool_choice");
    if (choice.one_of("type", {"function", "allowed_tools"}) == "function")
      return require_tool(chat, choice.object("function").text("name"));
    const Fields allowed = choice.object("allowed_tools");
    std::vector<std::string> names;
    for (const Fields& tool : allowed.objects("tools")) names.push_back(tool.object("function").text_or("name"));
    allow_tools(chat, names);
    return set_tool_mode(chat, allowed.one_of("mode", {"auto", "required"}));
  }
  set_tool_mode(chat, body.one_of("tool_choice", {"auto", "none", "required"}));
}

Json call_json(const Block& block, const std::string& arguments) {
  Json function = {{"name", block.name}, {"arguments", arguments}};
  return {{"id", "call_" + block.id}, {"type", "function"}, {"function", std::move(function)}};
}

const char* field_of(const Block& block) {
  return block.kind == Block::Kind::Content ? "content" : "reasoning_content";
}

class ChatWriter final : public ChoicesWriter {
 public:
  ChatWriter(const Query& query, const Job& job)
      : ChoicesWriter(query, job, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        calls_(job.orders.size()),
        ended_(job.orders.size()) {}

  void begin(std::string& out) override {
    for (size_t choice = 0; choice < calls_.size(); ++choice)
      write_delta({.choice = choice}, R"({"role":"assistant","content":""})", nullptr, out);
  }

  // Without the role, since SDKs join all that they get of it.
  void keep_alive(std::string& out) override {
    const auto choice = static_cast<size_t>(std::ranges::find(ended_, false) - ended_.begin());
    write_delta({.choice = choice}, R"({"content":""})", nullptr, out);
  }

  void add(const Event& event, const Reply& reply, std::string& out) override {
    if (event.kind == Event::Kind::End) {
      ended_[event.choice] = true;
      return write_delta(event, "{}", &reply, out);
    }
    const Block& block = reply.blocks[event.block];
    if (block.kind == Block::Kind::Call) return add_to_call(event, block, out);
    if (event.kind != Event::Kind::Text) return;
    write_delta(event, format_text(R"({{"{}":{}}})", field_of(block), json_text(event.text)), nullptr, out);
  }

 private:
  void add_to_call(const Event& event, const Block& block, std::string& out) {
    size_t& index = calls_[event.choice];
    if (event.kind == Event::Kind::Close) {
      ++index;
      return;
    }
    Json call =
        event.kind == Event::Kind::Open ? call_json(block, "") : Json{{"function", {{"arguments", event.text}}}};
    call["index"] = index;
    write_delta(event, format_text(R"({{"tool_calls":[{}]}})", json_text(call)), nullptr, out);
  }

  void write_delta(const Event& event, const std::string& delta, const Reply* finished, std::string& out) const {
    Json logprobs;
    if (!event.scores.empty()) append_logprobs(logprobs["content"], *tokenizer_, event.scores);
    write_chunk(out, choice_text(event.choice, R"("delta":)" + delta, json_text(logprobs), finished));
  }

  std::string whole_choice(size_t index, const Reply& reply) override {
    Json message = {{"role", "assistant"}, {"content", ""}};
    Json scores = Json::array();
    for (const Block& block : reply.blocks) {
      append_logprobs(scores, *tokenizer_, block.scores);
      if (block.kind == Block::Kind::Call) {
        message["tool_calls"].push_back(call_json(block, block.text));
      } else {
        message[field_of(block)] = message.value(field_of(block), "") + block.text;
      }
    }
    append_logprobs(scores, *tokenizer_, reply.last_scores);
    if (message.contains("tool_calls") && message.value("content", "").empty()) message["content"] = nullptr;
    Json logprobs;
    if (wants_logprobs_) logprobs["content"] = std::move(scores);
    return choice_text(index, R"("message":)" + json_text(message), json_text(logprobs), &reply);
  }

  std::vector<size_t> calls_;  // that each choice has closed
  std::vector<bool> ended_;
};

}  // namespace

Chat read_openai_chat(const Fields& body, const ServedModel& model) {
  body.refuse_unsupported({"functions", "function_call"}, "use 'tools' and 'tool_choice'");
  body.refuse_unsupported({"audio", "web_search_options", "chat_template", "documents"});
  for (const std::string& modality : body.texts("modalities")) {
    if (modality != "text") body.refuse("modalities", format_text("has {}; only text is supported", excerpt(modality)));
  }
  Chat chat = start_chat(body, model);
  body.required("messages");
  const std::vector<Fields> messages = body.objects("messages");
  for (const Fields& message : messages) chat.messages.push_back(read_message(message, &message == &messages.back()));
  chat.continues_last = body.flag("continue_final_message").value_or(false) ||
                        (!messages.empty() && (messages.back().flag("partial") == true ||  //
                                               messages.back().flag("prefix") == true));
  chat.add_generation_prompt = body.flag("add_generation_prompt").value_or(true);
  set_effort(chat, body.text_or("reasoning_effort"));
  read_tools(body, chat);
  return chat;
}

Step chat_completions(const Query& query) {
  const Fields& body = query.body;
  const auto model = query.model();
  Chat chat = read_openai_chat(body, *model);
  AnswerOptions options =
      read_options(body, *model, body.has("max_completion_tokens") ? "max_completion_tokens" : "max_tokens", "stop");
  read_choice_options(body, options);
  const auto alternatives = body.integer("top_logprobs", 0, GenerationRequest::kMaxAlternatives).value_or(0);
  if (body.flag("logprobs").value_or(false)) options.logprobs = alternatives;
  if (!options.logprobs && alternatives > 0) body.refuse("top_logprobs", "needs 'logprobs' to be true");
  Job job = make_chat_job(query.service.pool, model, std::move(chat), std::move(options));
  const auto writer = std::make_shared<ChatWriter>(query, job);
  return answer(query.service, std::move(job), writer, query.streams());
}

}  // namespace ferrule::server
