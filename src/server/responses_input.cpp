#include "server/responses_input.h"

#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "core/log.h"
#include "server/api_error.h"

namespace ferrule::server {
namespace {

std::string plain_name(const std::string& space, const std::string& name) {
  return space.empty() || space.ends_with("__") ? space + name : space + "__" + name;
}

std::string called_name(const Fields& call) { return plain_name(call.text_or("namespace"), call.text("name")); }

// Codex offers web search and the like in every request, so these cannot be refused, or noted each time.
void note_skipped(const std::string& type) {
  constexpr size_t kMaxNotices = 32;
  static std::mutex mutex;
  static std::set<std::string> noted;
  const std::lock_guard lock(mutex);
  if (noted.size() < kMaxNotices && noted.insert(excerpt(type)).second) {
    notice("tools of type {} are not shown to models, since this server cannot run them", excerpt(type));
  }
}

Tool read_custom_tool(const Fields& definition) {
  static const Json parameters =
      parse_json(R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"]})", "a schema");
  Tool tool = read_tool(definition, "parameters");
  tool.parameters = &parameters;
  if (const Fields format = definition.object("format"); format.has("definition")) {
    append_line(tool.description, "The input must follow this grammar:\n" + format.text("definition"));
  }
  return tool;
}

void read_tools(const Fields& holder, const std::string& space, ResponsesInput& input) {
  for (const Fields& definition : holder.objects("tools")) {
    const std::string type = definition.text_or("type", "function");
    if (type == "namespace" && space.empty()) {
      read_tools(definition, definition.text("name"), input);
    } else if (type == "function" || type == "custom") {
      Tool tool = type == "custom" ? read_custom_tool(definition) : read_tool(definition, "parameters");
      const DeclaredTool declared{tool.name, space, type == "custom"};
      tool.name = plain_name(space, tool.name);
      input.tools[tool.name] = declared;
      input.chat.tools.push_back(std::move(tool));
    } else {
      note_skipped(type);
    }
  }
}

void read_tool_choice(const Fields& body, Chat& chat) {
  chat.parallel_calls = body.flag("parallel_tool_calls").value_or(true);
  if (body.has("tool_choice") && !body.is_text("tool_choice")) {
    const Fields choice = body.object("tool_choice");
    if (choice.one_of("type", {"function", "custom", "allowed_tools"}) != "allowed_tools")
      return require_tool(chat, called_name(choice));
    std::vector<std::string> names;
    for (const Fields& tool : choice.objects("tools")) {
      if (tool.has("name")) names.push_back(called_name(tool));
    }
    allow_tools(chat, names);
    return set_tool_mode(chat, choice.one_of("mode", {"auto", "required"}));
  }
  set_tool_mode(chat, body.one_of("tool_choice", {"auto", "none", "required"}));
}

std::string read_text(const Fields& holder, const char* name, Unseen unseen = Unseen::Noted) {
  return read_content(holder, name, {"input_text", "output_text", "text", "refusal"}, unseen);
}

// Reasoning, text and calls come as separate items, but templates want them in one message.
ChatMessage& assistant_turn(std::vector<ChatMessage>& messages) {
  if (messages.empty() || messages.back().role != "assistant") messages.push_back({.role = "assistant"});
  return messages.back();
}

void read_item(const Fields& item, bool is_last, ResponsesInput& input) {
  std::vector<ChatMessage>& messages = input.chat.messages;
  const std::string type =
      item.one_of("type", {"message", "reasoning", "function_call", "function_call_output", "custom_tool_call",
                           "custom_tool_call_output", "web_search_call", "additional_tools"});
  if (type == "additional_tools") {
    read_tools(item, "", input);
  } else if (type == "message") {
    item.required("role");
    const std::string role = item.one_of("role", {"user", "assistant", "system", "developer"});
    if (role == "assistant") return append_line(assistant_turn(messages).content, read_text(item, "content"));
    messages.push_back({.role = role == "user" ? "user" : "system",
                        .content = read_text(item, "content", is_last ? Unseen::Refused : Unseen::Noted)});
  } else if (type == "reasoning") {
    std::string text = read_content(item, "content", {"reasoning_text", "text"});
    if (text.empty()) text = read_content(item, "summary", {"summary_text"});
    if (!text.empty()) append_line(assistant_turn(messages).reasoning, text);
  } else if (type.ends_with("_output")) {
    messages.push_back({.role = "tool", .content = read_text(item, "output"), .call_id = item.text_or("call_id")});
  } else if (type == "web_search_call") {  // another server's, which holds no results
    note_skipped("web_search");
  } else {
    const std::string arguments =
        type == "function_call" ? item.text_or("arguments") : json_text({{"input", item.text("input")}});
    assistant_turn(messages).calls.push_back({item.text_or("call_id"), called_name(item), arguments});
  }
}

}  // namespace

ResponsesInput read_responses_input(const Fields& body, const ServedModel& model) {
  body.refuse_unsupported({"previous_response_id", "conversation", "prompt", "background"},
                          "this server stores nothing, so send the whole conversation as 'input'");
  body.refuse_unsupported({"context_management"});
  body.one_of("truncation", {"disabled"});
  ResponsesInput input{.chat = start_chat(body, model)};
  std::vector<ChatMessage>& messages = input.chat.messages;
  read_tools(body, "", input);
  if (std::string instructions = body.text_or("instructions"); !instructions.empty()) {
    messages.push_back({.role = "system", .content = std::move(instructions)});
  }
  if (body.required("input").is_string()) {
    messages.push_back({.role = "user", .content = body.text("input")});
  } else {
    const std::vector<Fields> items = body.objects("input");
    for (const Fields& item : items) read_item(item, &item == &items.back(), input);
  }
  read_tool_choice(body, input.chat);
  set_effort(input.chat, body.object("reasoning").text_or("effort"));
  return input;
}

}  // namespace ferrule::server
