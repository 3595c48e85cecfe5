// Anthropic's POST /v1/messages and /v1/messages/count_tokens.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/answer.h"
#include "server/ids.h"
#include "server/prompt.h"
#include "server/routes.h"

namespace ferrule::server {
namespace {

// Claude Code opens with a line that changes with each request, and would keep the prefix cache from ever hitting.
std::string read_system(const Fields& body) {
  std::string text = read_content(body, "system", {"text"});
  if (text.starts_with("x-anthropic-billing-header:")) text.erase(0, (text + '\n').find('\n') + 1);
  return text;
}

// Results become messages of their own, ahead of the text that came with them.
void read_message(const Fields& fields, bool is_last, std::vector<ChatMessage>& messages) {
  fields.required("role");
  ChatMessage message{.role = fields.one_of("role", {"user", "assistant", "system"})};
  if (fields.is_text("content")) {
    message.content = fields.text("content");
    return messages.push_back(std::move(message));
  }
  const size_t before = messages.size();
  for (const Fields& block : fields.objects("content")) {
    const std::string type = block.text_or("type", "text");
    if (type == "thinking") {
      append_line(message.reasoning, block.text_or("thinking"));
    } else if (type == "tool_use" && message.role == "assistant") {
      message.calls.push_back({block.text_or("id"), block.text("name"), json_text(block.object("input").json())});
    } else if (type == "tool_result" && message.role != "assistant") {
      const bool failed = block.flag("is_error") == true || block.text_or("status") == "failed";
      messages.push_back({.role = "tool",
                          .content = (failed ? "Error: " : "") + read_content(block, "content", {"text"}),
                          .call_id = block.text_or("tool_use_id")});
    } else if (type == "compaction") {
      append_line(message.content, block.text_or("content"));
    } else if (type != "redacted_thinking" && type != "tool_addition" && type != "tool_removal") {
      append_line(message.content, read_part(block, {"text"}, is_last ? Unseen::Refused : Unseen::Noted));
    }
  }
  const bool says_nothing = message.content.empty() && (messages.size() > before || message.role == "system");
  if (!says_nothing) messages.push_back(std::move(message));
}

// A system message may add a tool, or withdraw one.
void change_tools(const Fields& message, Chat& chat, std::vector<Tool>& withdrawn) {
  for (const Fields& block : message.is_text("content") ? std::vector<Fields>() : message.objects("content")) {
    const std::string type = block.text_or("type");
    if (type != "tool_addition" && type != "tool_removal") continue;
    const Fields tool = block.object("tool");
    const bool is_new = tool.one_of("type", {"tool_reference", "tool_definition"}) == "tool_definition";
    const std::string name = (is_new ? tool.object("definition") : tool).text("name");
    const bool adds = type == "tool_addition" && !is_new;
    std::vector<Tool>& from = adds ? withdrawn : chat.tools;
    if (const auto found = std::ranges::find(from, name, &Tool::name); found != from.end()) {
      if (!is_new) (adds ? chat.tools : withdrawn).push_back(std::move(*found));
      from.erase(found);
    }
    if (is_new) chat.tools.push_back(read_tool(tool.object("definition"), "input_schema"));
  }
}

void read_tools(const Fields& body, Chat& chat) {
  for (const Fields& tool : body.objects("tools")) {
    // All tools are shown, so the model has no need to search for them.
    if (tool.text_or("type").starts_with("tool_search_tool")) continue;
    tool.one_of("type", {"custom"});
    chat.tools.push_back(read_tool(tool, "input_schema"));
  }
  std::vector<Tool> withdrawn;
  for (const Fields& message : body.objects("messages")) change_tools(message, chat, withdrawn);
  const Fields choice = body.object("tool_choice");
  chat.parallel_calls = !choice.flag("disable_parallel_tool_use").value_or(false);
  const std::string type = choice.one_of("type", {"auto", "any", "tool", "none"});
  if (type == "tool") return require_tool(chat, choice.text("name"));
  set_tool_mode(chat, type == "any" ? "required" : type);
}

void read_thinking(const Fields& body, Chat& chat) {
  chat.effort = body.object("output_config").text_or("effort");
  chat.thinking_by_default = false;
  if (!body.has("thinking")) return;
  const Fields thinking = body.object("thinking");
  const std::string type = thinking.one_of("type", {"enabled", "adaptive", "disabled", "between_tools"});
  chat.thinking =
      type == "between_tools" ? !chat.messages.empty() && chat.messages.back().role == "tool" : type != "disabled";
  if (thinking.has("budget_tokens")) chat.thinking_budget = thinking.integer("budget_tokens", 0);
}

Chat read_chat(const Fields& body, const ServedModel& model) {
  body.refuse_unsupported({"container", "mcp_servers"});
  Chat chat = start_chat(body, model);
  if (std::string system = read_system(body); !system.empty()) {
    chat.messages.push_back({.role = "system", .content = std::move(system)});
  }
  const std::vector<Fields> messages = body.objects("messages");
  if (messages.empty()) body.refuse("messages", "must have at least one message");
  const auto is_user = [](const Fields& message) { return message.text_or("role") == "user"; };
  const auto after_last_user = std::find_if(messages.rbegin(), messages.rend(), is_user).base();
  for (auto message = messages.begin(); message != messages.end(); ++message) {
    if (message < after_last_user && message->text_or("clear_at") == "next_user_message") continue;
    read_message(*message, message + 1 == messages.end(), chat.messages);
  }
  chat.continues_last = !chat.messages.empty() && chat.messages.back().role == "assistant";
  read_tools(body, chat);
  read_thinking(body, chat);
  return chat;
}

// Clients hand a signature back, and some insist on one. Nothing checks it.
std::string signature_of(const Block& block) { return "sig_" + block.id; }

Json block_json(const Block& block, bool filled) {
  const std::string text = filled ? block.text : "";
  if (block.kind == Block::Kind::Content) return {{"type", "text"}, {"text", text}};
  if (block.kind == Block::Kind::Reasoning) {
    return {{"type", "thinking"}, {"thinking", text}, {"signature", filled ? signature_of(block) : ""}};
  }
  Json input = filled && !block.cut_off ? parse_arguments(text) : Json::object();
  return {{"type", "tool_use"}, {"id", "toolu_" + block.id}, {"name", block.name}, {"input", std::move(input)}};
}

Json delta_json(const Block& block, const std::string& text) {
  if (block.kind == Block::Kind::Content) return {{"type", "text_delta"}, {"text", text}};
  if (block.kind == Block::Kind::Reasoning) return {{"type", "thinking_delta"}, {"thinking", text}};
  return {{"type", "input_json_delta"}, {"partial_json", text}};
}

Json usage_json(const Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
          {"cache_creation_input_tokens", 0},
          {"cache_read_input_tokens", usage.cached_tokens},
          {"output_tokens", usage.completion_tokens},
          {"output_tokens_details", {{"thinking_tokens", usage.reasoning_tokens}}}};
}

class MessageWriter final : public Writer {
 public:
  MessageWriter(std::string model, const ModelPool& pool, const Job& job)
      : model_(std::move(model)), pool_(pool), served_(job.model), prompt_tokens_(job.prompt_tokens) {}

  std::string whole(const std::vector<Reply>& replies, const Usage& usage) override {
    Json message = message_json(usage);
    for (const Block& block : replies.front().blocks) message["content"].push_back(block_json(block, true));
    message.update(ending_json(replies.front()));
    return json_text(message);
  }

  // What was cached is not known yet. message_delta's usage replaces this one.
  void begin(std::string& out) override {
    write(out, "message_start", {{"message", message_json({.prompt_tokens = prompt_tokens_})}});
  }

  void add(const Event& event, const Reply& reply, std::string& out) override {
    if (event.kind == Event::Kind::End) return;
    const Block& block = reply.blocks[event.block];
    const auto write_delta = [&](Json delta) {
      write(out, "content_block_delta", {{"index", event.block}, {"delta", std::move(delta)}});
    };
    if (event.kind == Event::Kind::Text) return write_delta(delta_json(block, event.text));
    if (event.kind == Event::Kind::Open) {
      return write(out, "content_block_start", {{"index", event.block}, {"content_block", block_json(block, false)}});
    }
    if (block.kind == Block::Kind::Reasoning)
      write_delta({{"type", "signature_delta"}, {"signature", signature_of(block)}});
    write(out, "content_block_stop", {{"index", event.block}});
  }

  void keep_alive(std::string& out) override { write(out, "ping", Json::object()); }

  void end(const std::vector<Reply>& replies, const Usage& usage, std::string& out) override {
    write(out, "message_delta", {{"delta", ending_json(replies.front())}, {"usage", usage_json(usage)}});
    write(out, "message_stop", Json::object());
  }

  void fail(const ApiError& error, std::string& out) override {
    write_event(out, "error", error_body(error, Dialect::Anthropic));
  }

 private:
  static void write(std::string& out, const char* type, Json data) {
    data["type"] = type;
    write_event(out, type, json_text(data));
  }

  Json ending_json(const Reply& reply) const {
    constexpr std::array kReasons = {"end_turn", "stop_sequence", "tool_use", "max_tokens"};
    const bool is_full =
        reply.finish == Finish::Length && prompt_tokens_ + std::ssize(reply.tokens) >= context_of(pool_, *served_);
    return {
        {"stop_reason", is_full ? "model_context_window_exceeded" : kReasons.at(static_cast<size_t>(*reply.finish))},
        {"stop_sequence", reply.finish == Finish::StopString ? Json(reply.stop_string) : Json()}};
  }

  Json message_json(const Usage& usage) const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_},
            {"content", Json::array()},
            {"stop_reason", nullptr},
            {"stop_sequence", nullptr},
            {"usage", usage_json(usage)}};
  }

  std::string id_ = new_id("msg_");
  std::string model_;
  const ModelPool& pool_;
  std::shared_ptr<const ServedModel> served_;
  int64_t prompt_tokens_;
};

}  // namespace

Step messages(const Query& query) {
  const Fields& body = query.body;
  const auto model = query.model();
  Chat chat = read_chat(body, *model);
  AnswerOptions options = read_options(body, *model, "max_tokens", "stop_sequences");
  for (const Fields& format : {body.object("output_config").object("format"), body.object("output_format")}) {
    read_format(format, format, options);
  }
  Job job = make_chat_job(query.service.pool, model, std::move(chat), std::move(options));
  const auto writer = std::make_shared<MessageWriter>(query.name_of(*model), query.service.pool, job);
  return answer(query.service, std::move(job), writer, query.streams());
}

Step count_tokens(const Query& query) {
  const auto model = query.model();
  return at_once(json_response({{"input_tokens", chat_tokens(*model, read_chat(query.body, *model)).size()}}));
}

}  // namespace ferrule::server
