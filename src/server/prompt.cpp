#include "server/prompt.h"

#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "server/api_error.h"
#include "server/http/http_limits.h"
#include "text/reply/harmony.h"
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

// Harmony knows three efforts, and prints the word in its system message.
std::string effort_for(const ServedModel& model, const std::string& effort) {
  if (model.chat->chat_template().call_format() != CallFormat::Harmony) return effort;
  if (effort == "minimal" || effort == "low") return "low";
  if (effort == "high" || effort == "xhigh" || effort == "max") return "high";
  if (effort == "medium") return effort;
  throw InputError("the reasoning effort {} is not known; use low, medium or high", excerpt(effort));
}

Json template_variables(const ServedModel& model, const Chat& chat) {
  Json variables = Json::object();
  if (chat.thinking_by_default) variables["enable_thinking"] = *chat.thinking_by_default;
  variables.update(parse_json(model.template_arguments, "the model's chat_template_kwargs"));
  if (chat.thinking) variables["enable_thinking"] = *chat.thinking;
  if (!chat.effort.empty()) variables["reasoning_effort"] = effort_for(model, chat.effort);
  for (const auto& entry : chat.template_arguments->items()) {
    if (!entry.value().is_null()) variables[entry.key()] = entry.value();
  }
  return variables;
}

// Appends the start of the answer as the model would write it, from its opening mark on.
void prefill(ChatPrompt& prompt, const ChatMessage& start, const text::ControlTokens& control_tokens) {
  ReplyShape& shape = prompt.shape;
  const text::ReasoningMarks& marks = text::marks_of(shape.reasoning);
  const bool is_harmony = shape.reasoning == ReasoningFormat::Harmony;
  if (shape.starts_in_reasoning) prompt.text.resize(prompt.text.rfind(marks.open));
  if (shape.starts_in_answer) prompt.text.resize(prompt.text.rfind(text::harmony::kFinal));

  std::string answer = control_tokens.escape(start.content, true);
  if (!answer.starts_with(marks.open) && (shape.starts_in_reasoning || !start.reasoning.empty())) {
    answer = format_text("{}{}{}{}", marks.opening, control_tokens.escape(start.reasoning, true),
                         answer.empty() ? "" : reasoning_end(shape.reasoning, false), answer);
  } else if (is_harmony && !answer.starts_with(marks.open)) {
    answer.insert(0, text::harmony::kFinal);
  }
  prompt.text += answer;
  const bool is_open =
      start.content.empty() || (answer.starts_with(marks.open) && answer.find(marks.close) == std::string::npos);
  shape.starts_in_reasoning = shape.may_reason = is_open;
  shape.starts_in_answer = is_harmony && !is_open;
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

  if (chat.thinking == false || chat.thinking_budget == 0) prompt.skip_reasoning(!chat.tools.empty());
  chat.is_prefilled = !start.content.empty() || !start.reasoning.empty();
  if (chat.is_prefilled) prefill(prompt, start, model.chat->control_tokens());
  return prompt;
}

Prompt chat_tokens(const ServedModel& model, Chat chat) {
  const ChatPrompt prompt = render_prompt(model, chat, std::make_shared<const Json>(tools_json(chat.tools)));
  return model.chat->encode(prompt.text);
}

}  // namespace ferrule::server
