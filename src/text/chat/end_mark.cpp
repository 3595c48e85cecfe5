#include "text/chat/end_mark.h"

#include <algorithm>

#include "core/error.h"
#include "text/reply/markup.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

using Ids = std::vector<int32_t>;

constexpr std::string_view kAnswer = "97314860";

// Empty if the template rejects them.
std::string rendered(const Renderer& renderer, std::initializer_list<const char*> roles) {
  Conversation conversation;
  for (const std::string role : roles)
    conversation.messages.push_back({.role = role, .content = std::string(role == "assistant" ? kAnswer : "Hello")});
  try {
    return renderer.render(conversation, conversation.messages.back().role == "user");
  } catch (const InputError&) {
    return "";
  }
}

std::string after_answer(const std::string& text) {
  const size_t at = text.rfind(kAnswer);
  return at == std::string::npos ? "" : text.substr(at + kAnswer.size());
}

std::optional<int32_t> end_mark_in(Ids closing, const Ids& midway, const Tokenizer& tokenizer,
                                   std::span<const int32_t> stop_ids) {
  // Some templates add a mark to the whole conversation, which is no part of the turn.
  const auto parting = std::ranges::mismatch(closing, midway).in1;
  const auto is_blank = [&](int32_t id) { return without_leading_blank(tokenizer.bytes_of(id)).empty(); };
  if (!std::all_of(closing.begin(), parting, is_blank)) closing.erase(parting, closing.end());

  std::erase_if(closing, is_blank);
  if (const auto stop = std::ranges::find_first_of(closing, stop_ids); stop != closing.end()) return *stop;
  const auto added = tokenizer.added_tokens();
  const auto first = closing.empty() ? added.end() : std::ranges::find(added, closing.front(), &Tokenizer::Added::id);
  if (first == added.end() || is_marker(first->content)) return std::nullopt;
  return first->id;
}

}  // namespace

TurnMarks TurnMarks::find(const Renderer& renderer, const Tokenizer& tokenizer, std::span<const int32_t> stop_ids) {
  const std::string two_rounds = rendered(renderer, {"user", "assistant", "user"});
  TurnMarks marks{.closing = after_answer(rendered(renderer, {"user", "assistant"})),
                  .ids = tokenizer.encode(two_rounds + rendered(renderer, {"system", "user"}), false)};
  marks.end_mark = end_mark_in(tokenizer.encode_continuation(marks.closing),
                               tokenizer.encode_continuation(after_answer(two_rounds)), tokenizer, stop_ids);
  return marks;
}

}  // namespace ferrule::text
