#include "data/turns.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/error.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

constexpr size_t kNotFound = std::string_view::npos;
constexpr std::string_view kMarker = "\xEF\xB7\x90";  // U+FDD0, which Unicode keeps for a program's own use
constexpr std::string_view kThinkStart = "<think>";
constexpr std::string_view kThinkEnd = "</think>";

Json first_messages(const Json& request, size_t count, bool add_generation_prompt) {
  Json shortened = request;
  Json& messages = shortened["messages"];
  messages.erase(messages.begin() + static_cast<ptrdiff_t>(count), messages.end());
  shortened["add_generation_prompt"] = add_generation_prompt;
  return shortened;
}

// The conversation through `turn`, which says only the marker.
std::string render_marked(const ChatTemplate& chat_template, const Json& request, size_t turn) {
  Json marked = first_messages(request, turn + 1, false);
  marked["messages"][turn] = {{"role", "assistant"}, {"content", kMarker}};
  return chat_template.render(marked);
}

size_t common_length(std::string_view left, std::string_view right) {
  auto length = static_cast<size_t>(std::ranges::mismatch(left, right).in1 - left.begin());
  while (length < left.size() && text::is_continuation_byte(left[length])) --length;
  return length;
}

std::string_view trimmed(std::string_view text) {
  return text::without_trailing_blank(text::without_leading_blank(text));
}

// Where the answer starts in a finished conversation that does not begin with the prompt.
size_t find_answer(const ChatTemplate& chat_template, const Json& request, size_t turn, std::string_view prompt,
                   std::string_view finished) {
  const size_t history = common_length(chat_template.render(first_messages(request, turn, false)), prompt);
  const size_t shared = common_length(prompt, finished);
  if (shared >= history) {
    // They part within the turn's opening, as "<think>" and "</think>" do. Keep the tag whole.
    const size_t bracket = prompt.substr(0, shared).find_last_of("<>");
    return bracket != kNotFound && bracket >= history && prompt[bracket] == '<' ? bracket : shared;
  }
  // The template wrote the earlier turns differently, so find this one by changing it.
  const size_t start = common_length(finished, render_marked(chat_template, request, turn));
  const bool lacks_space = start > 0 && finished[start - 1] == ' ' && !prompt.ends_with(' ');
  return lacks_space ? start - 1 : start;
}

std::string_view content_of(const Json& message) { return message["content"].get_ref<const std::string&>(); }

std::string_view reasoning_of(const Json& message) {
  for (const char* name : ChatTemplate::kReasoningFields) {
    if (message.contains(name) && message[name].is_string())
      return trimmed(message[name].get_ref<const std::string&>());
  }
  const size_t end = content_of(message).find(kThinkEnd);
  const std::string_view thought = end == kNotFound ? "" : trimmed(content_of(message).substr(0, end));
  return trimmed(thought.substr(thought.starts_with(kThinkStart) ? kThinkStart.size() : 0));
}

// Makes an answer carry on from a prompt that opens or closes the reasoning, where the finished turn does not.
void match_reasoning(Exchange& exchange, const Json& message) {
  std::string& answer = exchange.answer;
  const std::string_view thought = reasoning_of(message);
  if (trimmed(exchange.prompt).ends_with(kThinkStart)) {
    if (answer.starts_with(kThinkStart)) answer.erase(0, kThinkStart.size());
    if (answer.find(kThinkEnd) != kNotFound) return;
    answer.erase(0, answer.find_first_not_of('\n'));
    answer = format_text("{}{}{}\n\n{}", thought, thought.empty() ? "" : "\n", kThinkEnd, answer);
  } else if (trimmed(exchange.prompt).ends_with(kThinkEnd) && answer.find(kThinkEnd) != kNotFound) {
    if (!thought.empty()) {
      throw InputError(
          "the answer has reasoning, but the chat template's prompt rules that out; remove it, or turn thinking on "
          "in the record's chat_template_kwargs");
    }
    answer.erase(0, answer.find(kThinkEnd) + kThinkEnd.size());
  }
}

// A template that skips the message would leave only the stop token to train on, unnoticed.
void check_content_is_shown(const ChatTemplate& chat_template, const Json& request, size_t turn,
                            std::string_view answer) {
  constexpr size_t kSampleBytes = 16;
  const Json& message = request["messages"][turn];
  const std::string_view content = trimmed(content_of(message));
  const std::string_view ending = content.substr(content.size() - std::min(content.size(), kSampleBytes));
  if (answer.find(ending) != kNotFound || message.contains("tool_calls")) return;
  if (render_marked(chat_template, request, turn).find(kMarker) != kNotFound) return;
  throw InputError("the chat template leaves out the content of message {}; use one that prints answers", turn + 1);
}

}  // namespace

Exchange render_turn(const ChatTemplate& chat_template, const Json& request, size_t turn) {
  Exchange exchange{.prompt = chat_template.render(first_messages(request, turn, true))};
  const std::string finished = chat_template.render(first_messages(request, turn + 1, false));
  if (finished.starts_with(exchange.prompt)) {
    exchange.answer = finished.substr(exchange.prompt.size());
  } else {
    exchange.answer = finished.substr(find_answer(chat_template, request, turn, exchange.prompt, finished));
    match_reasoning(exchange, request["messages"][turn]);
  }
  check_content_is_shown(chat_template, request, turn, exchange.answer);
  return exchange;
}

std::string render_sequel(const ChatTemplate& chat_template, const Json& request, size_t turn) {
  Json probe = first_messages(request, std::min(turn + 2, request["messages"].size()), false);
  Json& messages = probe["messages"];
  messages[turn]["content"] = kMarker;
  if (messages.size() == turn + 1) {
    const bool calls_tool = messages[turn].contains("tool_calls") && !messages[turn]["tool_calls"].empty();
    messages.push_back({{"role", calls_tool ? "tool" : "user"}, {"content", "."}});
  }
  const std::string text = chat_template.render(probe);
  const size_t marker = text.rfind(kMarker);
  return marker == kNotFound ? "" : text.substr(marker + kMarker.size());
}

}  // namespace ferrule::data
