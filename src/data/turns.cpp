#include "data/turns.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

constexpr size_t kNotFound = std::string_view::npos;
constexpr std::string_view kMarker = "\xEF\xB7\x90";  // U+FDD0, which Unicode keeps for a program's own use
constexpr std::string_view kThinkStart = "<think>";
constexpr std::string_view kThinkEnd = "</think>";
constexpr std::string_view kSpace = " \t\r\n";

Json first_messages(const Json& request, size_t count, bool add_generation_prompt) {
  Json shortened = request;
  Json& messages = shortened["messages"];
  messages.erase(messages.begin() + static_cast<ptrdiff_t>(count), messages.end());
  shortened["add_generation_prompt"] = add_generation_prompt;
  return shortened;
}

size_t common_length(std::string_view left, std::string_view right) {
  auto length = static_cast<size_t>(std::ranges::mismatch(left, right).in1 - left.begin());
  while (length < left.size() && text::is_continuation_byte(left[length])) --length;
  return length;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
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
  Json marked = first_messages(request, turn + 1, false);
  marked["messages"][turn] = {{"role", "assistant"}, {"content", kMarker}};
  const size_t start = common_length(finished, chat_template.render(marked));
  const bool lacks_space = start > 0 && finished[start - 1] == ' ' && !prompt.ends_with(' ');
  return lacks_space ? start - 1 : start;
}

// The message's own reasoning, closed, for a template that leaves it out of a finished turn.
std::string closed_reasoning(const Json& message) {
  std::string_view thought = message["content"].get_ref<const std::string&>();
  thought = thought.find(kThinkEnd) == kNotFound ? "" : trimmed(thought.substr(0, thought.find(kThinkEnd)));
  if (thought.starts_with(kThinkStart)) thought.remove_prefix(kThinkStart.size());
  if (message.contains("reasoning_content") && message["reasoning_content"].is_string()) {
    thought = message["reasoning_content"].get_ref<const std::string&>();
  }
  thought = trimmed(thought);
  return format_text("{}{}{}\n\n", thought, thought.empty() ? "" : "\n", kThinkEnd);
}

}  // namespace

Exchange render_turn(const ChatTemplate& chat_template, const Json& request, size_t turn) {
  std::string prompt = chat_template.render(first_messages(request, turn, true));
  const std::string finished = chat_template.render(first_messages(request, turn + 1, false));
  if (finished.starts_with(prompt)) {
    std::string answer = finished.substr(prompt.size());
    return {std::move(prompt), std::move(answer)};
  }
  std::string answer = finished.substr(find_answer(chat_template, request, turn, prompt, finished));
  if (trimmed(prompt).ends_with(kThinkStart)) {
    if (answer.starts_with(kThinkStart)) answer.erase(0, kThinkStart.size());
    if (answer.find(kThinkEnd) == kNotFound) {
      answer = closed_reasoning(request["messages"][turn]) + answer.erase(0, answer.find_first_not_of('\n'));
    }
  }
  return {std::move(prompt), std::move(answer)};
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
