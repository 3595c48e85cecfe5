#include "text/chat/encoder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "text/chat/repairs.h"
#include "text/chat/tool_list.h"
#include "text/reply/harmony.h"
#include "text/unicode.h"

namespace ferrule {
namespace {

// From the least change to the most, without those that would change nothing.
std::vector<Repairs> candidate_repairs(const Conversation& conversation) {
  const std::vector<ChatMessage>& messages = conversation.messages;
  const auto uses_tools = [](const ChatMessage& message) { return message.role == "tool" || !message.calls.empty(); };
  const bool has_tools = conversation.tools || std::ranges::any_of(messages, uses_tools);
  const bool has_opening = messages.front().role == "system";
  const bool has_late = std::ranges::count(messages, "system", &ChatMessage::role) > (has_opening ? 1 : 0);
  std::vector<Repairs> candidates;
  using enum Repairs::Tools;
  for (const Repairs::Tools tools : {AsGiven, Described, SpelledOut}) {
    if ((tools == Described && !conversation.tools) || (tools == SpelledOut && !has_tools)) continue;
    for (const bool alternate : {false, true}) {
      candidates.push_back({.tools = tools, .alternate = alternate});
      if (has_late) candidates.push_back({.tools = tools, .late_instructions = true, .alternate = alternate});
      if (has_opening || tools != AsGiven) candidates.push_back({tools, has_late, true, alternate});
    }
  }
  return candidates;
}

// Calls `use` with the repaired conversation, which is a copy only if there is something to repair.
template <class Use>
std::string with_repairs(const Conversation& prepared, const Repairs& repairs, CallFormat format, const Use& use) {
  if (repairs == Repairs{}) return use(prepared);
  Conversation repaired = prepared;
  if (repairs.tools == Repairs::Tools::Described) text::describe_tools(repaired, format);
  if (repairs.tools == Repairs::Tools::SpelledOut) text::spell_out_tools(repaired);
  if (repairs.late_instructions) text::give_late_instructions_to_user(repaired.messages);
  if (repairs.opening_instructions) text::give_opening_instructions_to_user(repaired.messages);
  if (repairs.alternate) text::alternate_roles(repaired.messages);
  return use(repaired);
}

[[noreturn]] void refuse_missing(const std::string& missing) {
  throw InputError("the chat template leaves out {}; name one that prints it with --chat-template", missing);
}

void escape(ChatMessage& message, const text::ControlTokens& tokens) {
  const bool is_answer = message.role == "assistant";
  message.content = tokens.escape(message.content, is_answer);
  for (std::string* text : {&message.reasoning, &message.name, &message.call_id}) *text = tokens.escape(*text, false);
  if (!message.extras.empty()) message.extras = json_text(tokens.escape_json(parse_json(message.extras, "a message")));
  for (ToolCall& call : message.calls) {
    call = {tokens.escape(call.id, false), tokens.escape(call.name, false),
            json_text(tokens.escape_json(parse_arguments(call.arguments)))};
  }
}

// Gemma 4's templates cut an answer at these, even after an escape, so the escape goes inside them.
void hide_channel_marks(ChatMessage& message) {
  if (message.role != "assistant") return;
  for (const std::string_view mark : {"<|channel>", "<channel|>"}) {
    const std::string hidden = format_text("<{}{}", text::kEscape, mark.substr(1));
    message.content = text::replaced(message.content, mark, hidden);
  }
}

// Gemma 4 reasons only where its system turn says so, which by default it does not.
void think_if_trained_to(Conversation& conversation) {
  const auto reasons = [](const ChatMessage& message) { return message.trained && !message.reasoning.empty(); };
  if (std::ranges::none_of(conversation.messages, reasons)) return;
  Json variables = conversation.variables ? *conversation.variables : Json::object();
  if (variables["enable_thinking"].is_null()) variables["enable_thinking"] = true;
  conversation.variables = std::make_shared<const Json>(std::move(variables));
}

}  // namespace

void ChatPrompt::skip_reasoning(bool may_call) {
  const text::ReasoningMarks& marks = text::marks_of(shape.reasoning);
  const bool is_harmony = shape.reasoning == ReasoningFormat::Harmony;
  if (ends_in_open_reasoning(text, shape.reasoning)) {
    text += shape.reasoning == ReasoningFormat::Gemma4 ? std::string(marks.close)
                                                       : reasoning_end(shape.reasoning, may_call);
  } else if (is_harmony && text.ends_with(text::harmony::kAssistant)) {
    // A call needs a header of its own, so only an empty analysis can tell the model to go on.
    text += may_call ? format_text("{}{}", marks.open, marks.ending) : std::string(text::harmony::kFinal);
  } else {
    return;
  }
  shape.starts_in_reasoning = shape.may_reason = false;
  shape.starts_in_answer = is_harmony && !may_call;
}

ChatEncoder::ChatEncoder(std::shared_ptr<const Tokenizer> tokenizer, ChatTemplate chat_template,
                         std::span<const int32_t> stop_ids, bool allow_special_tokens)
    : tokenizer_(std::move(tokenizer)),
      renderer_(std::move(chat_template)),
      marks_(text::TurnMarks::find(renderer_, *tokenizer_, stop_ids)),
      allow_special_tokens_(allow_special_tokens) {
  if (allow_special_tokens) return;
  // DeepSeek's <｜User｜> opens a turn, and is not marked as special. A plain word that a tokenizer adds is no such
  // mark.
  std::vector<int32_t> further(stop_ids.begin(), stop_ids.end());
  for (const int32_t id : marks_.ids) {
    if (tokenizer_->bytes_of(id).find_first_of("<[") != std::string::npos) further.push_back(id);
  }
  control_tokens_ = text::ControlTokens(*tokenizer_, further);
}

ChatPrompt ChatEncoder::prompt(Conversation conversation, bool add_generation_prompt) const {
  return render(prepare(std::move(conversation)), add_generation_prompt);
}

Conversation ChatEncoder::prepare(Conversation conversation) const {
  std::vector<ChatMessage>& messages = conversation.messages;
  const ReasoningFormat reasoning = reasoning_format_of(chat_template().call_format());
  for (size_t index = 0; index < messages.size(); ++index) {
    messages[index].number = index + 1;
    if (reasoning != ReasoningFormat::Think) text::separate_reasoning(messages[index]);
    escape(messages[index], control_tokens_);
    if (reasoning == ReasoningFormat::Gemma4 && !allow_special_tokens_) hide_channel_marks(messages[index]);
  }
  if (reasoning == ReasoningFormat::Gemma4) think_if_trained_to(conversation);
  Json tools = conversation.tools ? control_tokens_.escape_json(text::standard_tools(*conversation.tools)) : Json();
  conversation.tools = tools.empty() ? nullptr : std::make_shared<const Json>(std::move(tools));

  const text::TemplateTraits& traits = renderer_.traits();
  text::link_results(messages);
  text::join_opening_instructions(messages);
  if (!traits.native_tools) text::spell_out_tools(conversation);
  if (!traits.lists_tools) text::describe_tools(conversation, chat_template().call_format());
  if (!traits.several_calls) text::separate_calls(messages);
  if (!traits.text_beside_calls) text::separate_text_from_calls(messages);
  if (traits.alternates) text::alternate_roles(messages);
  return conversation;
}

ChatPrompt ChatEncoder::render(const Conversation& prepared, bool add_generation_prompt) const {
  if (prepared.messages.empty()) throw InputError("the conversation has no messages");
  std::string first_failure;
  for (const Repairs& repairs : candidate_repairs(prepared)) {
    try {
      ChatPrompt prompt{.repairs = repairs};
      prompt.text =
          with_repairs(prepared, repairs, chat_template().call_format(), [&](const Conversation& conversation) {
            const std::string missing = renderer_.find_missing(conversation, add_generation_prompt);
            if (!missing.empty()) refuse_missing(missing);
            return renderer_.render(conversation, add_generation_prompt);
          });
      prompt.shape = chat_template().reply_shape(prompt.text);
      if (repairs.tools == Repairs::Tools::SpelledOut || !renderer_.traits().native_tools)
        prompt.shape.format = CallFormat::Qwen3;
      return prompt;
    } catch (const InputError& error) {
      if (first_failure.empty()) first_failure = error.what();
    }
  }
  throw InputError("{}", first_failure);
}

std::string ChatEncoder::render_with(const Conversation& prepared, const Repairs& repairs,
                                     bool add_generation_prompt) const {
  return with_repairs(prepared, repairs, chat_template().call_format(), [&](const Conversation& conversation) {
    return renderer_.render(conversation, add_generation_prompt);
  });
}

void ChatEncoder::check_answer(const Conversation& prepared, const Repairs& repairs) const {
  const std::string missing =
      with_repairs(prepared, repairs, chat_template().call_format(),
                   [&](const Conversation& conversation) { return renderer_.find_missing(conversation, false, true); });
  if (!missing.empty()) refuse_missing(missing);
}

std::vector<int32_t> ChatEncoder::encode(std::string_view text, size_t limit) const {
  return tokenizer_->encode_as(text, {.escaped = true, .limit = limit});
}

}  // namespace ferrule
