#include "server/prompt.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>
#include <unordered_map>
#include <utility>

#include "server/http_limits.h"
#include "text/chat/encoder.h"
#include "text/unicode.h"

namespace ferrule::server {
namespace {

using Messages = std::vector<Message>;

constexpr std::string_view kReasoningStart = "<think>";

void shorten_results(Messages& messages, const Tokenizer& tokenizer, size_t most) {
  for (Message& message : messages) {
    if (message.role != "tool" || message.content.size() <= most) continue;
    const std::vector<int32_t> ids = tokenizer.encode(message.content, false);
    if (ids.size() <= most) continue;
    message.content = format_text("{}\n[Cut to the first {} of {} tokens.]",
                                  tokenizer.decode(std::span(ids).first(most)), most, ids.size());
  }
}

void name_results(Messages& messages) {
  std::unordered_map<std::string_view, std::string_view> names;
  for (Message& message : messages) {
    for (const Call& call : message.calls) names[call.id] = call.name;
    if (message.role == "tool" && message.name.empty()) message.name = names[message.call_id];
  }
}

// For a template that knows none of our formats: tools, calls and results become plain text in Qwen3's.
void spell_out_tools(Messages& messages, const Json& tools) {
  for (Message& message : messages) {
    for (const Call& call : std::exchange(message.calls, {})) {
      append_line(message.content, format_text("<tool_call>\n{{\"name\": {}, \"arguments\": {}}}\n</tool_call>",
                                               json_text(call.name), json_text(parse_arguments(call.arguments))));
    }
    if (message.role != "tool") continue;
    message = {.role = "user", .content = format_text("<tool_response>\n{}\n</tool_response>", message.content)};
  }
  if (tools.empty()) return;
  std::string guide = "You can use these tools:\n";
  for (const Json& tool : tools) guide += json_text(tool.at("function")) + '\n';
  guide +=
      "To use one, write the following, then wait for its result:\n"
      "<tool_call>\n{\"name\": NAME, \"arguments\": OBJECT}\n</tool_call>";
  const auto first_turn = std::ranges::find_if(messages, [](const Message& each) { return each.role != "system"; });
  messages.insert(first_turn, {.role = "system", .content = guide});
}

// Most templates look at only one.
void merge_opening_instructions(Messages& messages) {
  size_t count = 0;
  for (; count < messages.size() && messages[count].role == "system"; ++count) {
    if (count > 0) messages.front().content += "\n\n" + messages[count].content;
  }
  if (count > 1) messages.erase(messages.begin() + 1, messages.begin() + static_cast<ptrdiff_t>(count));
}

Json message_json(const Message& message) {
  Json json = {{"role", message.role}, {"content", message.content}};
  if (!message.reasoning.empty()) json["reasoning_content"] = message.reasoning;
  if (!message.name.empty()) json["name"] = message.name;
  if (!message.call_id.empty()) json["tool_call_id"] = message.call_id;
  for (const Call& call : message.calls) {
    Json function = {{"name", call.name}, {"arguments", parse_arguments(call.arguments)}};
    json["tool_calls"].push_back({{"id", call.id}, {"type", "function"}, {"function", std::move(function)}});
  }
  return json;
}

Json template_variables(const ServedModel& model, const Chat& chat) {
  Json variables = Json::object();
  if (chat.thinking_by_default) variables["enable_thinking"] = *chat.thinking_by_default;
  variables.update(parse_json(model.template_arguments, "the model's chat_template_kwargs"));
  if (chat.thinking) variables["enable_thinking"] = *chat.thinking;
  if (!chat.effort.empty()) variables["reasoning_effort"] = chat.effort;
  for (const auto& entry : chat.template_arguments->items()) {
    if (!entry.value().is_null()) variables[entry.key()] = entry.value();
  }
  variables["add_generation_prompt"] = chat.add_generation_prompt || chat.continues_last;
  return variables;
}

// The start of a text, as it would appear even in a template that trims it.
std::string_view sample_of(std::string_view text) {
  return text::without_trailing_blank(text::without_leading_blank(text).substr(0, 48));
}

// Some templates reject a system message after the first turn, and others skip it. The user then says it instead.
std::string render(const ChatTemplate& chat_template, Json variables, const Messages& messages) {
  Json& list = variables["messages"] = Json::array();
  std::vector<size_t> late;
  for (const Message& message : messages) {
    if (message.role == "system" && !list.empty()) late.push_back(list.size());
    list.push_back(message_json(message));
  }
  try {
    std::string text = chat_template.render(variables);
    if (late.empty() || text.find(sample_of(messages[late.back()].content)) != std::string::npos) return text;
  } catch (const InputError&) {
    if (late.empty()) throw;
  }
  for (const size_t index : late) list[index]["role"] = "user";
  return chat_template.render(variables);
}

// The start of the answer as the model would write it, from its opening tag on.
std::string answer_start(const Message& start, bool prompt_opens_reasoning) {
  if (start.content.starts_with(kReasoningStart)) return start.content;
  if (!prompt_opens_reasoning && start.reasoning.empty()) return start.content;
  return format_text("{}\n{}{}{}", kReasoningStart, start.reasoning, start.content.empty() ? "" : kReasoningEnd,
                     start.content);
}

void prefill(ChatPrompt& prompt, const Message& start) {
  if (start.content.empty() && start.reasoning.empty()) return;
  const std::string text = answer_start(start, prompt.shape.starts_in_reasoning);
  if (prompt.shape.starts_in_reasoning) prompt.text.resize(prompt.text.rfind(kReasoningStart));
  prompt.text += text;
  const bool is_open = text.starts_with(kReasoningStart) && text.find("</think>") == std::string::npos;
  prompt.shape.starts_in_reasoning = prompt.shape.may_reason = is_open;
  prompt.is_prefilled = true;
}

}  // namespace

Json tools_json(const std::vector<Tool>& tools) {
  if (tools.size() > kMaxTools) throw InputError("the request has {} tools; give at most {}", tools.size(), kMaxTools);
  Json list = Json::array();
  for (const Tool& tool : tools) {
    Json function = {{"name", tool.name}, {"description", tool.description}};
    function["parameters"] =
        tool.parameters != nullptr ? *tool.parameters : Json{{"type", "object"}, {"properties", Json::object()}};
    if (tool.strict) function["strict"] = true;
    list.push_back({{"type", "function"}, {"function", std::move(function)}});
  }
  return list;
}

ChatPrompt render_prompt(const ServedModel& model, Chat& chat, const Json& tools) {
  if (model.chat == nullptr) {
    throw InputError("{} has no chat template; use /v1/completions, or give it a chat_template.jinja", model.id);
  }
  Messages messages = std::move(chat.messages);
  Message start;
  if (chat.continues_last) {
    if (messages.empty() || messages.back().role != "assistant" || !messages.back().calls.empty()) {
      throw InputError("only an assistant's message without tool calls can be continued");
    }
    start = std::move(messages.back());
    messages.pop_back();
  }
  if (messages.empty()) throw InputError("the conversation has no messages");

  if (chat.max_tool_result_tokens) shorten_results(messages, *model.tokenizer, *chat.max_tool_result_tokens);
  name_results(messages);
  const bool knows_tools = model.chat->chat_template().call_format() != CallFormat::None;
  if (!knows_tools) spell_out_tools(messages, tools);
  merge_opening_instructions(messages);
  Json variables = template_variables(model, chat);
  variables["tools"] = knows_tools && !tools.empty() ? tools : Json();
  ChatPrompt prompt{.text = render(model.chat->chat_template(), std::move(variables), messages)};

  // Some templates open the reasoning whatever they are told.
  const bool must_not_think = chat.thinking == false || chat.thinking_budget == 0;
  if (must_not_think && ends_in_open_reasoning(prompt.text)) prompt.text += kReasoningEnd;
  prompt.shape = model.chat->chat_template().reply_shape(prompt.text);
  prompt.shape.format = knows_tools ? model.chat->chat_template().call_format() : CallFormat::Qwen3;
  prefill(prompt, start);
  return prompt;
}

Prompt chat_tokens(const ServedModel& model, Chat chat) {
  return model.tokenizer->encode(render_prompt(model, chat, tools_json(chat.tools)).text, false);
}

}  // namespace ferrule::server
