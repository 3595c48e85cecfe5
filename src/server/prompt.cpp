#include "server/prompt.h"

#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "server/http/http_limits.h"
#include "text/reply/markup.h"

namespace ferrule::server {
namespace {

using Messages = std::vector<ChatMessage>;

void shorten_results(Messages& messages, const Tokenizer& tokenizer, size_t most) {
  for (ChatMessage& message : messages) {
    if (message.role != "tool" || message.content.size() <= most) continue;
    const std::vector<int32_t> ids = tokenizer.encode(message.content, false);
    if (ids.size() <= most) continue;
    message.content = format_text("{}\n[Cut to the first {} of {} tokens.]",
                                  tokenizer.decode(std::span(ids).first(most)), most, ids.size());
  }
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
  return variables;
}

// The start of the answer as the model would write it, from its opening tag on.
std::string answer_start(const ChatMessage& start, bool prompt_opens_reasoning) {
  if (start.content.starts_with(text::kThinkOpen)) return start.content;
  if (!prompt_opens_reasoning && start.reasoning.empty()) return start.content;
  return format_text("{}\n{}{}{}", text::kThinkOpen, start.reasoning, start.content.empty() ? "" : kReasoningEnd,
                     start.content);
}

void prefill(ChatPrompt& prompt, const ChatMessage& start, const text::ControlTokens& control_tokens) {
  const std::string answer = control_tokens.escape(answer_start(start, prompt.shape.starts_in_reasoning), true);
  if (prompt.shape.starts_in_reasoning) prompt.text.resize(prompt.text.rfind(text::kThinkOpen));
  prompt.text += answer;
  const bool is_open = answer.starts_with(text::kThinkOpen) && answer.find(text::kThinkClose) == std::string::npos;
  prompt.shape.starts_in_reasoning = prompt.shape.may_reason = is_open;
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

ChatPrompt render_prompt(const ServedModel& model, Chat& chat, std::shared_ptr<const Json> tools) {
  if (model.chat == nullptr) {
    throw InputError("{} has no chat template; use /v1/completions, or give it a chat_template.jinja", model.id);
  }
  Messages messages = std::move(chat.messages);
  ChatMessage start;
  if (chat.continues_last) {
    if (messages.empty() || messages.back().role != "assistant" || !messages.back().calls.empty()) {
      throw InputError("only an assistant's message without tool calls can be continued");
    }
    start = std::move(messages.back());
    messages.pop_back();
  }
  if (messages.empty()) throw InputError("the conversation has no messages");

  if (chat.max_tool_result_tokens) shorten_results(messages, *model.tokenizer, *chat.max_tool_result_tokens);
  Conversation conversation{std::move(messages), std::move(tools),
                            std::make_shared<const Json>(template_variables(model, chat))};
  ChatPrompt prompt = model.chat->prompt(std::move(conversation), chat.add_generation_prompt || chat.continues_last);

  // Some templates open the reasoning whatever they are told.
  const bool must_not_think = chat.thinking == false || chat.thinking_budget == 0;
  if (must_not_think && ends_in_open_reasoning(prompt.text)) {
    prompt.text += kReasoningEnd;
    prompt.shape.starts_in_reasoning = prompt.shape.may_reason = false;
  }
  chat.is_prefilled = !start.content.empty() || !start.reasoning.empty();
  if (chat.is_prefilled) prefill(prompt, start, model.chat->control_tokens());
  return prompt;
}

Prompt chat_tokens(const ServedModel& model, Chat chat) {
  const ChatPrompt prompt = render_prompt(model, chat, std::make_shared<const Json>(tools_json(chat.tools)));
  return model.chat->encode(prompt.text);
}

}  // namespace ferrule::server
