#include "server/apis/responses_input.h"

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

// Reads a request's own items, and those that it names in the store.
class ItemReader {
 public:
  ItemReader(ResponseStore& store, ResponsesInput& input) : store_(store), input_(input) {}

  void read_previous(const std::string& id) {
    const auto items = store_.conversation(id);
    if (!items) throw gone("previous_response_not_found", "previous_response_id", id);
    if (input_.turn) input_.turn->previous_id = id;
    for (const std::string& json : *items) read_stored(json);
  }

  void read_own(const Fields& item, bool is_last) {
    const bool is_bare_id = !item.has("type") && !item.has("role") && item.has("id");
    if (!is_bare_id && item.text_or("type") != "item_reference") {
      read_item(item, is_last, input_);
      if (input_.turn) input_.turn->items.push_back({.json = json_text(item.json())});
      return;
    }
    auto json = store_.item(item.text("id"));
    if (!json) throw gone("item_not_found", "input", item.text("id"));
    read_stored(*json);
    if (input_.turn) input_.turn->items.push_back({.json = std::move(*json)});
  }

 private:
  static ApiError gone(const char* code, const char* field, const std::string& id) {
    return {400, code,
            format_text("'{}' names {}, which this server does not hold; send the whole conversation as 'input'", field,
                        excerpt(id)),
            field};
  }

  void read_stored(const std::string& json) {
    constexpr size_t kMostStoredBytes = size_t{16} << 20;
    stored_bytes_ += json.size();
    if (stored_bytes_ > kMostStoredBytes) {
      throw InputError("the stored items that this request names have over {}", format_bytes(kMostStoredBytes));
    }
    const auto& item = input_.recalled.emplace_back(std::make_shared<const Json>(parse_json(json, "a stored item")));
    read_item(Fields(*item), false, input_);
  }

  ResponseStore& store_;
  ResponsesInput& input_;
  size_t stored_bytes_ = 0;
};

}  // namespace

ResponsesInput read_responses_input(const Fields& body, const ServedModel& model, ResponseStore& store) {
  body.refuse_unsupported({"conversation", "prompt", "background"},
                          "send the whole conversation as 'input', or give 'previous_response_id'");
  body.refuse_unsupported({"context_management"});
  ResponsesInput input{.chat = start_chat(body, model)};
  std::vector<ChatMessage>& messages = input.chat.messages;
  read_tools(body, "", input);
  if (std::string instructions = body.text_or("instructions"); !instructions.empty()) {
    messages.push_back({.role = "system", .content = std::move(instructions)});
  }
  if (body.flag("store").value_or(true)) input.turn.emplace();
  ItemReader reader(store, input);
  if (const std::string id = body.text_or("previous_response_id"); !id.empty()) reader.read_previous(id);
  if (body.required("input").is_string()) {
    const Json message = {{"role", "user"}, {"content", body.text("input")}};
    reader.read_own(Fields(message), true);
  } else {
    const std::vector<Fields> items = body.objects("input");
    for (const Fields& item : items) reader.read_own(item, &item == &items.back());
  }
  read_tool_choice(body, input.chat);
  set_effort(input.chat, body.object("reasoning").text_or("effort"));
  return input;
}

}  // namespace ferrule::server
