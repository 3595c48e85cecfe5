#include "text/chat/messages.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "text/chat/tool_list.h"
#include "text/chat_template.h"
#include "text/json_values.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

using Messages = std::vector<ChatMessage>;

constexpr auto kRoleNames =
    std::to_array<std::pair<std::string_view, std::string_view>>({{"system", "system"},
                                                                  {"developer", "system"},
                                                                  {"user", "user"},
                                                                  {"human", "user"},
                                                                  {"prompter", "user"},
                                                                  {"assistant", "assistant"},
                                                                  {"gpt", "assistant"},
                                                                  {"chatgpt", "assistant"},
                                                                  {"model", "assistant"},
                                                                  {"bot", "assistant"},
                                                                  {"ai", "assistant"},
                                                                  {"tool", "tool"},
                                                                  {"function", "tool"},
                                                                  {"ipython", "tool"},
                                                                  {"observation", "tool"},
                                                                  {"tool_response", "tool"},
                                                                  {"function_response", "tool"}});

// Tables hold lists and objects as JSON in a string, and some tools encode them twice.
Json unquoted(Json value, std::string_view what) {
  for (int round = 0; round < 2 && value.is_string(); ++round) {
    const std::string text = value.get<std::string>();
    value = without_leading_blank(text).empty() ? Json() : parse_json(text, what);
  }
  return value;
}

bool is_part(const Json& value) {
  const Json* type = member(value, "type");
  return type != nullptr && (*type == "text" || *type == "image" || *type == "image_url");
}

bool is_trained(LooseFields& turn) {
  bool trained = true;
  for (const char* key : {"weight", "train", "training"}) {
    if (!turn.has(key)) continue;
    const Json& value = turn.take(key);
    if (!value.is_boolean() && value != 0 && value != 1) throw InputError("'{}' must be 0 or 1", key);
    trained = trained && value != 0 && value != false;
  }
  return trained;
}

class MessageReader {
 public:
  MessageReader(const Json& tools, const NumberSpellings& spellings, Messages& messages)
      : tools_(tools), spellings_(spellings), messages_(messages) {}

  void read(const Json& value) {
    LooseFields turn(value, spellings_);
    const bool is_sharegpt = !turn.has("role") && turn.has("from");
    const std::string role = turn.text(is_sharegpt ? "from" : "role");
    const std::string_view other_key = turn.first_of({"content", "value", "text"});
    const std::string_view key = !other_key.empty() ? other_key : is_sharegpt ? "value" : "content";
    if (const std::string name = folded_name(role); name == "function_call" || name == "tool_call")
      return read_call_turn(turn, key);

    ChatMessage message{
        .role = standard_role(role), .call_id = turn.optional_text("tool_call_id"), .name = turn.optional_text("name")};
    message.trained = is_trained(turn) && message.role == "assistant";
    for (const char* name : ChatTemplate::kReasoningFields) {
      std::string reasoning = turn.optional_text(name);
      if (message.reasoning.empty()) message.reasoning = std::move(reasoning);
    }
    for (const char* name : {"tool_calls", "function_call"}) {
      if (turn.has(name)) read_calls(turn.take(name), message);
    }
    if (!message.calls.empty() && message.role != "assistant") throw InputError("only the assistant can call tools");
    if (!message.calls.empty() && turn.has("tool_responses") && !turn.peek("tool_responses")->empty()) {
      // In Gemma's own layout one message holds the calls, their results, and the answer that follows them.
      messages_.push_back(std::exchange(message, {.role = "assistant", .trained = message.trained}));
      read_responses(turn.take("tool_responses"));
      if (!turn.has(key) || turn.take(key) == Json("")) return;
    }
    const size_t before = messages_.size();
    if (turn.has(key) || (message.calls.empty() && !turn.has("refusal"))) read_content(turn, key, message);
    append_line(message.content, turn.optional_text("refusal"));
    if (messages_.size() > before && message.content.empty() && message.calls.empty()) return;  // it held only results

    Json extras = Json::object();
    for (const std::string& name : turn.unread()) extras[name] = value[name];
    if (!extras.empty()) message.extras = json_text(extras);
    messages_.push_back(std::move(message));
  }

 private:
  // ShareGPT gives calls a turn of their own.
  void read_call_turn(LooseFields& turn, std::string_view key) {
    ChatMessage message{.role = "assistant", .trained = is_trained(turn)};
    read_calls(turn.take(key), message);
    if (message.calls.empty()) throw InputError("'{}' holds no call", key);
    // The text and the calls before it are of the same turn of the assistant's.
    if (messages_.empty() || messages_.back().role != "assistant") return messages_.push_back(std::move(message));
    std::ranges::move(message.calls, std::back_inserter(messages_.back().calls));
  }

  void read_responses(const Json& responses) {
    if (!responses.is_array()) throw InputError("'tool_responses' must be a list, not {}", responses.type_name());
    for (const Json& response : responses) {
      LooseFields fields(response, spellings_);
      messages_.push_back({.role = "tool",
                           .content = fields.spelled("response", fields.take("response")),
                           .name = fields.optional_text("name")});
    }
  }

  void read_calls(const Json& value, ChatMessage& message) const {
    const Json calls = unquoted(value, "a tool call");
    if (calls.is_null()) return;
    if (!calls.is_array()) return read_call(calls, message);
    for (const Json& call : calls) read_call(unquoted(call, "a tool call"), message);
  }

  void read_call(const Json& value, ChatMessage& message) const {
    if (!value.is_object()) throw InputError("a tool call must be an object, not {}", value.type_name());
    LooseFields call(value, spellings_);
    const Json* nested = call.peek("function");
    LooseFields function(nested != nullptr && nested->is_object() ? *nested : value, spellings_);
    const std::string name = function.text("name");
    const Json* given = function.peek(function.first_of({"arguments", "parameters", "input", "args"}));
    Json arguments =
        given != nullptr ? unquoted(*given, format_text("the arguments of {}", text::quoted(name))) : Json();
    if (arguments.is_null()) arguments = Json::object();
    if (!arguments.is_object())
      throw InputError("the arguments of {} must be an object, not {}", text::quoted(name), arguments.type_name());
    if (given != nullptr && given->is_object()) drop_padding(arguments, name, tools_);
    message.calls.push_back({call.optional_text("id"), name, json_text(arguments)});
  }

  void read_content(LooseFields& holder, std::string_view key, ChatMessage& message) const {
    const Json& content = holder.take(key);
    if (message.role == "tool" ? is_json_result(content) || content.is_string()
                               : !content.is_array() && !is_part(content)) {
      message.content = holder.spelled(key, content);
      return;
    }
    if (!content.is_array()) return read_part(content, message);
    for (const Json& part : content) read_part(part, message);
  }

  void read_part(const Json& value, ChatMessage& message) const {
    if (value.is_string()) return append_line(message.content, value.get_ref<const std::string&>());
    if (!value.is_object()) throw InputError("a part of the content must be an object, not {}", value.type_name());
    LooseFields part(value, spellings_);
    const std::string type = part.optional_text("type");
    if (type == "thinking" || type == "reasoning") {
      append_line(message.reasoning, part.optional_text(part.first_of({"thinking", "reasoning", "text"})));
    } else if (type == "tool_use" && message.role == "assistant") {
      read_call(value, message);
    } else if (type == "tool_result") {
      ChatMessage result{.role = "tool", .call_id = part.optional_text("tool_use_id")};
      if (part.has("content")) read_content(part, "content", result);
      if (const Json* failed = part.peek("is_error"); failed != nullptr && *failed == true)
        result.content.insert(0, "Error: ");
      messages_.push_back(std::move(result));
    } else if (type == "refusal" || (part.has("text") && (type.empty() || type.ends_with("text")))) {
      append_line(message.content, part.text(type == "refusal" ? "refusal" : "text"));
    } else if (type != "redacted_thinking") {
      throw InputError("content other than text is not supported{}", type.empty() ? "" : ": " + text::quoted(type));
    }
  }

  const Json& tools_;
  const NumberSpellings& spellings_;
  Messages& messages_;
};

}  // namespace

std::string standard_role(std::string_view spelling) {
  std::string name = folded_name(spelling);
  std::ranges::replace(name, '-', '_');
  for (const auto& [other, role] : kRoleNames) {
    if (name == other) return std::string(role);
  }
  throw InputError("the role {} is not known; use system, user, assistant or tool", text::quoted(spelling));
}

bool is_message(const Json& value) {
  if (!value.is_object()) return false;
  const NumberSpellings none;
  const LooseFields fields(value, none);
  return (fields.has("role") && !fields.first_of({"content", "value", "tool_calls", "function_call"}).empty()) ||
         (fields.has("from") && fields.has("value"));
}

bool is_json_result(const Json& content) {
  return content.is_array() ? content.empty() || !std::ranges::all_of(content, is_part) : !content.is_string();
}

void read_messages(const Json& value, std::string_view key, const Json& tools, const NumberSpellings& spellings,
                   Messages& messages) {
  Json parsed;
  if (value.is_string() && try_parse_json(value.get_ref<const std::string&>(), parsed) && parsed.is_structured())
    return read_messages(parsed, key, tools, NumberSpellings(value.get_ref<const std::string&>()), messages);
  if (!value.is_array() && !is_message(value)) {
    throw InputError("'{}' must be a list of messages, not {}", key,
                     value.is_string() ? "a string that holds no such JSON" : value.type_name());
  }
  MessageReader reader(tools, spellings, messages);
  const size_t count = value.is_array() ? value.size() : 1;
  for (size_t index = 0; index < count; ++index) {
    try {
      reader.read(value.is_array() ? value[index] : value);
    } catch (const InputError& error) {
      throw InputError("message {} of '{}': {}", index + 1, key, error.what());
    }
  }
}

}  // namespace ferrule::text
