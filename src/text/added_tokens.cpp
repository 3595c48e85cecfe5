#include "text/added_tokens.h"

#include <algorithm>

#include "text/unicode.h"

namespace ferrule::text {
namespace {

// Each place in a text is compared with up to a whole token, and the trie takes some 40 bytes for each of its own.
constexpr size_t kMaxAddedTokenBytes = 1024;
constexpr size_t kMaxTrieBytes = size_t{4} << 20;

bool is_word_character(std::string_view character) {
  static const Regex word(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}])");
  return word.find(character).has_value();
}

bool is_space(std::string_view character) { return !character.empty() && is_white_space(code_point(character)); }

}  // namespace

std::string unescaped(std::string_view text) {
  std::string plain;
  for (size_t at = text.find(kEscape); at != std::string_view::npos; at = text.find(kEscape)) {
    const size_t kept = text.substr(at + kEscape.size()).starts_with(kEscape) ? kEscape.size() : 0;
    plain += text.substr(0, at + kept);
    text.remove_prefix(at + kept + kEscape.size());
  }
  return plain.append(text);
}

AddedToken AddedToken::read(const Component& entry) {
  return {.content = entry.text("content"),
          .id = entry.has("id") ? std::optional(entry.integer("id")) : std::nullopt,
          .single_word = entry.flag("single_word", false),
          .lstrip = entry.flag("lstrip", false),
          .rstrip = entry.flag("rstrip", false),
          .normalized = entry.flag("normalized", !entry.flag("special", true)),
          .special = entry.flag("special", false)};
}

void AddedTokenFinder::add(std::string_view spelling, const AddedToken& token, int32_t id) {
  if (spelling.empty()) return;
  if (spelling.size() > kMaxAddedTokenBytes) {
    throw InputError("the added token {} has over {} bytes", id, kMaxAddedTokenBytes);
  }
  if (edges_.size() > kMaxTrieBytes) throw InputError("the added tokens take over {}", format_bytes(kMaxTrieBytes));
  first_bytes_.set(static_cast<uint8_t>(spelling[0]));
  size_t node = 0;
  for (const char byte : spelling) {
    node = edges_.try_emplace(node * 256 + static_cast<uint8_t>(byte), edges_.size() + 1).first->second;
  }
  endings_[node] = {id, spelling.size(), token.single_word, token.lstrip, token.rstrip};
}

const AddedTokenFinder::Ending* AddedTokenFinder::longest_prefix(std::string_view text) const {
  const Ending* longest = nullptr;
  size_t node = 0;
  for (const char byte : text) {
    const auto edge = edges_.find(node * 256 + static_cast<uint8_t>(byte));
    if (edge == edges_.end()) break;
    node = edge->second;
    if (const auto ending = endings_.find(node); ending != endings_.end()) longest = &ending->second;
  }
  return longest;
}

std::string AddedTokenFinder::escape(std::string_view text) const {
  std::string escaped;
  size_t done = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool is_token = first_bytes_[static_cast<uint8_t>(text[at])] && longest_prefix(text.substr(at)) != nullptr;
    if (!is_token && (text[at] != kEscape[0] || !text.substr(at).starts_with(kEscape))) continue;
    escaped.append(text.substr(done, at - done)).append(kEscape);
    done = at;
  }
  return escaped.append(text.substr(done));
}

void AddedTokenFinder::split(std::string_view text, Place place, bool escaped, std::vector<int32_t>& ids,
                             const TextSink& sink) const {
  size_t done = 0;
  const auto hand_over = [&](size_t end) {
    if (done < end) sink(text.substr(done, end - done), done == 0 ? place : Place::Inside);
  };
  for (size_t at = 0; at < text.size();) {
    if (escaped && text[at] == kEscape[0] && text.substr(at).starts_with(kEscape)) {
      at += kEscape.size() + 1;
      continue;
    }
    const Ending* token = first_bytes_[static_cast<uint8_t>(text[at])] ? longest_prefix(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    size_t begin = at;
    at += token->length;
    if (token->single_word &&
        (is_word_character(character_before(text, begin)) || is_word_character(character_at(text, at)))) {
      continue;
    }
    while (token->lstrip && begin > done && is_space(character_before(text, begin))) {
      begin -= character_before(text, begin).size();
    }
    hand_over(begin);
    ids.push_back(token->id);
    done = token->rstrip ? std::max(done, at) : at;
    while (token->rstrip && is_space(character_at(text, done))) done += character_at(text, done).size();
  }
  hand_over(text.size());
}

}  // namespace ferrule::text
