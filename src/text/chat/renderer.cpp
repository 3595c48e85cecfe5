#include "text/chat/renderer.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "core/random.h"
#include "text/added_tokens.h"
#include "text/chat/call_placement.h"
#include "text/chat/fields.h"
#include "text/json_values.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

std::string short_id(const std::string& id) {
  constexpr size_t kLength = 9;
  const auto is_plain = [](unsigned char letter) { return std::isalnum(letter) != 0; };
  if (id.size() == kLength && std::ranges::all_of(id, is_plain)) return id;
  return format_text("{:016x}", random_key(0, id)).substr(0, kLength);
}

Json message_json(const ChatMessage& message, const TemplateTraits& traits) {
  if (traits.calls_in_content && !message.calls.empty()) {
    ChatMessage spelled = message;
    spelled.content += python_calls(std::exchange(spelled.calls, {}), markup_of(CallFormat::Lfm2));
    return message_json(spelled, traits);
  }
  const auto id = [&](const std::string& given) { return traits.short_ids ? short_id(given) : given; };
  Json json = {{"role", message.role == "tool" ? traits.result_role : message.role}, {"content", message.content}};
  if (traits.content_as_parts) json["content"] = Json::array({{{"type", "text"}, {"text", message.content}}});
  if (!message.reasoning.empty()) json["reasoning_content"] = message.reasoning;
  if (!message.name.empty()) json["name"] = message.name;
  if (!message.call_id.empty()) json["tool_call_id"] = id(message.call_id);
  for (const ToolCall& call : message.calls) {
    Json arguments = parse_arguments(call.arguments);
    if (traits.arguments_as_text) arguments = spaced_json(arguments);
    Json function = {{"name", call.name}, {"arguments", std::move(arguments)}};
    json["tool_calls"].push_back({{"id", id(call.id)}, {"type", "function"}, {"function", std::move(function)}});
  }
  if (!message.extras.empty()) json.update(parse_json(message.extras, "a message"));
  return json;
}

// A conversation of the same shape, in which each text is a numbered marker. To search a rendering for the real texts
// would find "4" anywhere, and miss a text that the template has escaped. Markers are digits, which no filter changes.
class Skeleton {
 public:
  explicit Skeleton(const Conversation& real) : conversation{.variables = real.variables} {
    for (const ChatMessage& message : real.messages) {
      first_of_last_ = parts_.size();
      ChatMessage& marked = conversation.messages.emplace_back(ChatMessage{
          .role = message.role, .call_id = message.call_id, .name = message.name, .extras = message.extras});
      if (!without_leading_blank(message.content).empty()) marked.content = mark({.message = &message});
      for (const ToolCall& call : message.calls)
        marked.calls.push_back(
            {call.id, call.name, json_text({{"a", mark({.message = &message, .name = call.name})}})});
    }
    end_of_last_ = parts_.size();
    if (!real.tools) return;
    const Json parameters = {
        {"type", "object"}, {"properties", {{"a", {{"type", "string"}, {"description", "A"}}}}}, {"required", {"a"}}};
    Json tools = Json::array();
    for (const Json& tool : *real.tools) {
      const std::string name = mark({.name = tool["function"]["name"].get_ref<const std::string&>()});
      tools.push_back(
          {{"type", "function"}, {"function", {{"name", name}, {"description", "D"}, {"parameters", parameters}}}});
    }
    conversation.tools = std::make_shared<const Json>(std::move(tools));
  }

  std::string find_missing(std::string_view rendering, bool only_last) const {
    std::vector<bool> shown(parts_.size());
    for (size_t at = rendering.find(kPrefix); at != std::string_view::npos; at = rendering.find(kPrefix, at + 1)) {
      const std::string_view digits = rendering.substr(at + kPrefix.size(), kDigits);
      size_t index = SIZE_MAX;
      std::from_chars(digits.data(), digits.data() + digits.size(), index);
      if (index < shown.size()) shown[index] = true;
    }
    for (size_t index = only_last ? first_of_last_ : 0; index < (only_last ? end_of_last_ : parts_.size()); ++index) {
      if (shown[index]) continue;
      const auto& [message, name] = parts_[index];
      if (message == nullptr) return format_text("the tool {}", text::quoted(name));
      if (message->number == 0) return "the description of the tools";
      return format_text("the {} of message {} ({})", name.empty() ? "content" : "call " + text::quoted(name),
                         message->number, message->role);
    }
    return "";
  }

  Conversation conversation;

 private:
  static constexpr std::string_view kPrefix = "9731486";
  static constexpr size_t kDigits = 8;

  struct Part {
    const ChatMessage* message = nullptr;  // null for a tool
    std::string_view name;                 // of a tool or a call
  };

  std::string mark(const Part& part) {
    parts_.push_back(part);
    return format_text("{}{:0{}}", kPrefix, parts_.size() - 1, kDigits);
  }

  std::vector<Part> parts_;
  size_t first_of_last_ = 0;
  size_t end_of_last_ = 0;
};

ChatMessage said(const char* role) { return {.role = role, .content = "text", .number = 1}; }

// A question, then the assistant's calls and their results.
Conversation tool_use(size_t calls, const char* text) {
  Conversation conversation{{said("user"), {.role = "assistant", .content = text, .number = 1}}};
  for (size_t call = 0; call < calls; ++call) {
    const std::string id = format_text("call_{}", call);
    conversation.messages[1].calls.push_back({id, "f", "{}"});
    conversation.messages.push_back({.role = "tool", .content = "text", .call_id = id, .name = "f", .number = 1});
  }
  return conversation;
}

}  // namespace

Renderer::Renderer(ChatTemplate chat_template) : template_(std::move(chat_template)) { find_traits(); }

std::string Renderer::render(const Conversation& conversation, bool add_generation_prompt) const {
  Json request = conversation.variables ? *conversation.variables : Json::object();
  request["add_generation_prompt"] = add_generation_prompt;
  request["tools"] = conversation.tools ? *conversation.tools : Json();
  Json& messages = request["messages"] = Json::array();
  Preambles preambles(markup_of(template_.call_format()));
  for (const ChatMessage& message : conversation.messages) {
    messages.push_back(message_json(message, traits_));
    preambles.take(message, messages.back());
  }
  std::string text = preambles.put_back(template_.render(std::move(request)));

  // tojson(ensure_ascii=true) spells our escape out. Before a control token, that is no text of the user's.
  constexpr std::string_view kSpelledEscape = "\\ufdd1";
  for (const char* opening : {"<", "["}) {
    const std::string spelled = std::string(kSpelledEscape) + opening;
    if (text.find(spelled) != std::string::npos) text = replaced(text, spelled, std::string(kEscape) + opening);
  }
  return text;
}

std::string Renderer::find_missing(const Conversation& conversation, bool add_generation_prompt, bool only_last) const {
  const Skeleton skeleton(conversation);
  return skeleton.find_missing(render(skeleton.conversation, add_generation_prompt), only_last);
}

bool Renderer::shows_all(const Conversation& conversation) const {
  try {
    return find_missing(conversation, conversation.messages.back().role != "assistant").empty();
  } catch (const InputError&) {
    return false;
  }
}

void Renderer::find_traits() {
  const Conversation question{{said("user")}};
  if (!shows_all(question)) {
    traits_.content_as_parts = true;
    traits_.content_as_parts = shows_all(question);
  }
  traits_.alternates = shows_all(question) && !shows_all({{said("user"), said("user")}});
  if (template_.call_format() != CallFormat::None) find_tool_traits();
}

void Renderer::find_tool_traits() {
  const Json tools = Json::array({{{"function", {{"name", "f"}}}}});
  const TemplateTraits without_tools = traits_;
  traits_.lists_tools = shows_all({{said("user")}, std::make_shared<const Json>(tools)});
  for (const char* role : {"tool", "ipython", "observation", "function"}) {
    for (const int choice : {0, 1, 2, 3}) {
      traits_.result_role = role;
      traits_.short_ids = choice == 1;
      traits_.arguments_as_text = choice == 2;
      traits_.calls_in_content = choice == 3 && template_.call_format() == CallFormat::Lfm2;
      if (!shows_all(tool_use(1, ""))) continue;
      traits_.native_tools = true;
      traits_.several_calls = shows_all(tool_use(2, ""));
      traits_.text_beside_calls = shows_all(tool_use(1, "text"));
      return;
    }
  }
  traits_ = without_tools;
}

}  // namespace ferrule::text
