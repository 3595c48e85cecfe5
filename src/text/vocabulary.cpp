#include "text/vocabulary.h"

#include <functional>

#include "core/error.h"

namespace ferrule::text {

void Vocabulary::add(std::string_view token, int64_t id) {
  if (id < 0 || id > kMaxTokenId) {
    throw InputError("the token '{}' has the id {}, outside 0 to {}", token, id, kMaxTokenId);
  }
  if (token.size() > kMaxTokenBytes) throw InputError("the token {} has over {} bytes", id, kMaxTokenBytes);
  if (entries_.size() > kMaxTokenId) throw InputError("there are more than {} tokens", kMaxTokenId + 1);
  const auto entry = static_cast<uint32_t>(entries_.size());
  entries_.push_back(
      {static_cast<uint32_t>(characters_.size()), static_cast<uint32_t>(token.size()), static_cast<int32_t>(id)});
  characters_ += token;

  const auto index = static_cast<size_t>(id);
  if (index >= entry_of_id_.size()) entry_of_id_.resize(index + 1, kNoEntry);
  entry_of_id_[index] = entry;

  if (2 * entries_.size() > slots_.size()) {
    slots_.assign(2 * slots_.size(), kNoEntry);
    for (uint32_t earlier = 0; earlier < entry; ++earlier) slots_[slot_of(text_of(earlier))] = earlier;
  }
  slots_[slot_of(token)] = entry;
}

std::optional<int32_t> Vocabulary::id_of(std::string_view token) const {
  const uint32_t entry = slots_[slot_of(token)];
  if (entry == kNoEntry) return std::nullopt;
  return entries_[entry].id;
}

std::optional<std::string_view> Vocabulary::token_of(int32_t id) const {
  const auto index = static_cast<size_t>(id);
  if (index >= entry_of_id_.size() || entry_of_id_[index] == kNoEntry) return std::nullopt;
  return text_of(entry_of_id_[index]);
}

std::string_view Vocabulary::text_of(uint32_t entry) const {
  return {characters_.data() + entries_[entry].offset, entries_[entry].length};
}

size_t Vocabulary::slot_of(std::string_view token) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(token) & mask;
  while (slots_[slot] != kNoEntry && text_of(slots_[slot]) != token) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace ferrule::text
