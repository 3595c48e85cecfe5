#include "text/chat/end_mark.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "text/reply/markup.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

using Ids = std::vector<int32_t>;

// What the template writes after an answer's text, at the end of a conversation or before a further question.
Ids ids_after_answer(const ChatTemplate& chat_template, const Tokenizer& tokenizer, bool is_last) {
  constexpr std::string_view kAnswer = "Zq7answer";
  Json messages = {{{"role", "user"}, {"content", "Hello"}}, {{"role", "assistant"}, {"content", kAnswer}}};
  if (!is_last) messages.push_back(messages.front());
  try {
    const std::string text = chat_template.render({{"messages", messages}});
    const size_t at = text.rfind(kAnswer);
    return at == std::string::npos ? Ids() : tokenizer.encode_continuation(text.substr(at + kAnswer.size()));
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

std::optional<int32_t> find_end_mark(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                     std::span<const int32_t> stop_ids) {
  Ids closing = ids_after_answer(chat_template, tokenizer, true);
  // Some templates add a mark to the whole conversation, which is no part of the turn.
  const Ids midway = ids_after_answer(chat_template, tokenizer, false);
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

}  // namespace ferrule::text
