#include "data/turns.h"

#include <algorithm>

#include "core/error.h"
#include "text/reply/harmony.h"
#include "text/reply/markup.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

using text::kThinkClose;
using text::kThinkOpen;
using text::without_outer_blank;

constexpr size_t kNotFound = std::string_view::npos;
constexpr std::string_view kMarker = "\xEF\xB7\x90";  // U+FDD0, which Unicode keeps for a program's own use

size_t common_length(std::string_view left, std::string_view right) {
  auto length = static_cast<size_t>(std::ranges::mismatch(left, right).in1 - left.begin());
  while (length < left.size() && text::is_continuation_byte(left[length])) --length;
  return length;
}

// Where the answer starts in a finished conversation that does not begin with the prompt.
size_t find_answer(const ChatEncoder& chat, Conversation conversation, const Repairs& repairs, std::string_view prompt,
                   std::string_view finished) {
  conversation.messages.pop_back();
  const size_t history = common_length(chat.render_with(conversation, repairs, false), prompt);
  const size_t shared = common_length(prompt, finished);
  if (shared >= history) {
    // They part within the turn's opening, as "<think>" and "</think>" do. Keep the tag whole.
    const size_t bracket = prompt.substr(0, shared).find_last_of("<>");
    return bracket != kNotFound && bracket >= history && prompt[bracket] == '<' ? bracket : shared;
  }
  // The template wrote the earlier turns differently, so find this one by changing it.
  conversation.messages.push_back({.role = "assistant", .content = std::string(kMarker)});
  const size_t start = common_length(finished, chat.render_with(conversation, repairs, false));
  // Harmony's first header is a part of the answer. An earlier analysis, which the prompt has, is gone from `finished`.
  using text::harmony::kAssistant;
  if (const size_t header = finished.rfind(kAssistant, start); prompt.ends_with(kAssistant) && header != kNotFound)
    return header + kAssistant.size();
  const bool lacks_space = start > 0 && finished[start - 1] == ' ' && !prompt.ends_with(' ');
  return lacks_space ? start - 1 : start;
}

std::string_view reasoning_of(const ChatMessage& message) {
  if (!message.reasoning.empty()) return without_outer_blank(message.reasoning);
  const size_t end = message.content.find(kThinkClose);
  const std::string_view thought =
      end == kNotFound ? "" : without_outer_blank(std::string_view(message.content).substr(0, end));
  return without_outer_blank(thought.substr(thought.starts_with(kThinkOpen) ? kThinkOpen.size() : 0));
}

// Makes an answer carry on from a prompt that opens or closes the reasoning, where the finished turn does not.
void match_reasoning(std::string_view prompt, const ChatMessage& message, ReasoningFormat format, std::string& answer) {
  const text::ReasoningMarks& marks = text::marks_of(format);
  const std::string_view thought = reasoning_of(message);
  if (ends_in_open_reasoning(prompt, format)) {
    if (answer.starts_with(marks.open)) answer.erase(0, marks.open.size());
    if (answer.find(marks.close) != kNotFound) return;
    answer.erase(0, answer.find_first_not_of('\n'));
    answer = format_text("{}{}{}", thought, thought.empty() ? text::without_leading_blank(marks.ending) : marks.ending,
                         answer);
  } else if (without_outer_blank(prompt).ends_with(marks.close) && answer.find(marks.close) != kNotFound) {
    if (!thought.empty()) {
      throw InputError(
          "the answer has reasoning, but the chat template's prompt rules that out; remove it, or turn thinking on "
          "in the record's chat_template_kwargs");
    }
    answer.erase(0, answer.find(marks.close) + marks.close.size());
  }
}

// The conversation's last message, as the template writes it after `prompt`.
std::string render_answer(const ChatEncoder& chat, const Conversation& conversation, const Repairs& repairs,
                          std::string_view prompt) {
  const ChatMessage& message = conversation.messages.back();
  std::string answer = chat.render_with(conversation, repairs, false);
  if (answer.starts_with(prompt)) {
    answer.erase(0, prompt.size());
  } else {
    answer.erase(0, find_answer(chat, conversation, repairs, prompt, answer));
    match_reasoning(prompt, message, reasoning_format_of(chat.chat_template().call_format()), answer);
  }
  // A template that skips the message would leave only the stop token to train on. Seeing the text spares the check.
  constexpr size_t kSampleBytes = 16;
  const std::string_view content = without_outer_blank(message.content);
  const std::string_view ending = content.substr(content.size() - std::min(content.size(), kSampleBytes));
  if (!message.calls.empty() || answer.find(ending) == kNotFound) chat.check_answer(conversation, repairs);

  // Without a token for it, the template's closing would end every answer visibly.
  const text::TurnMarks& marks = chat.turn_marks();
  if (!marks.end_mark && !without_outer_blank(marks.closing).empty() && answer.ends_with(marks.closing))
    answer.resize(answer.size() - marks.closing.size());
  return answer;
}

}  // namespace

TurnRenderer::TurnRenderer(const ChatEncoder& chat, const Conversation& prepared)
    : chat_(chat), conversation_(prepared) {
  const std::vector<ChatMessage>& messages = prepared.messages;
  const auto question = std::ranges::find(messages, "user", &ChatMessage::role);
  opening_ = std::ranges::find(question, messages.end(), "assistant", &ChatMessage::role) - messages.begin();
}

Conversation TurnRenderer::excerpt(size_t begin, size_t end) const {
  const auto first = conversation_.messages.begin();
  Conversation part{
      {first, first + static_cast<ptrdiff_t>(std::min(begin, opening_))}, conversation_.tools, conversation_.variables};
  part.messages.insert(part.messages.end(), first + static_cast<ptrdiff_t>(begin), first + static_cast<ptrdiff_t>(end));
  return part;
}

void TurnRenderer::advance(size_t turn) {
  constexpr size_t kShortConversation = 8;  // messages before the last turn, up to which a whole rendering is as quick
  if (turn_ < opening_ + kShortConversation || !render_recent(turn)) render_whole(turn);
  turn_ = turn;
}

void TurnRenderer::render_whole(size_t turn) {
  Conversation part = excerpt(0, turn);
  ChatPrompt prompt = chat_.render(part, true);
  part.messages.push_back(conversation_.messages[turn]);
  const std::string answer = render_answer(chat_, part, prompt.repairs, prompt.text);
  repairs_ = prompt.repairs;
  unchanged_ = common_length(text_, prompt.text);
  prompt_size_ = prompt.text.size();
  text_ = std::move(prompt.text) + answer;
  follows_reference_ = false;
}

// Each reference lies twice as far as the last, so that all of them take linear time, and little past a length limit.
void TurnRenderer::renew_reference(size_t turn) {
  reference_turn_ = std::min(2 * turn, conversation_.messages.size() - 1);
  while (!conversation_.messages[reference_turn_].trained) --reference_turn_;
  reference_ = {};
  follows_reference_ = false;
  reference_ = chat_.render(excerpt(0, reference_turn_), true);
}

bool TurnRenderer::render_recent(size_t turn) try {
  if (reference_turn_ < turn) renew_reference(turn);
  if (reference_.repairs != repairs_) return false;
  if (!follows_reference_ && !reference_.text.starts_with(text().substr(0, prompt_size_))) return false;

  const std::string opening = chat_.render_with(excerpt(turn_, turn_), repairs_, true);
  Conversation recent = excerpt(turn_, turn);
  const std::string prompt = chat_.render_with(recent, repairs_, true);
  if (!prompt.starts_with(opening)) return false;
  const std::string_view added = std::string_view(prompt).substr(opening.size());
  const std::string_view expected = std::string_view(reference_.text).substr(prompt_size_);
  if (turn == reference_turn_ ? expected != added : !expected.starts_with(added)) return false;

  recent.messages.push_back(conversation_.messages[turn]);
  const std::string answer = render_answer(chat_, recent, repairs_, prompt);
  unchanged_ = prompt_size_ + common_length(text().substr(prompt_size_), added);
  text_.resize(prompt_size_);
  prompt_size_ += added.size();
  text_.append(added).append(answer);
  return follows_reference_ = true;
} catch (const InputError&) {
  return false;  // the whole rendering reports it, if it is this turn's
}

std::string TurnRenderer::sequel() const {
  const bool is_last = turn_ + 1 == conversation_.messages.size();
  Conversation probe = excerpt(turn_, turn_ + (is_last ? 1 : 2));
  ChatMessage& answer = probe.messages[probe.messages.size() - (is_last ? 1 : 2)];
  answer.content = kMarker;
  if (is_last) {
    const std::string call_id = answer.calls.empty() ? "" : answer.calls.front().id;
    probe.messages.push_back({.role = call_id.empty() ? "user" : "tool", .content = ".", .call_id = call_id});
  }
  const std::string text = chat_.render_with(probe, repairs_, false);
  const size_t marker = text.rfind(kMarker);
  return marker == kNotFound ? "" : text.substr(marker + kMarker.size());
}

}  // namespace ferrule::data
