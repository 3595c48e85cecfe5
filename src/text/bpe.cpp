#include "text/bpe.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "text/unicode.h"

namespace ferrule::text {
namespace {

constexpr int kSeamBits = 20;
constexpr size_t kShortWord = 32;

uint64_t hash_pair(uint64_t left, uint64_t right) { return (left << 32 | right) * 0x9E3779B97F4A7C15; }

size_t seam_between(std::string_view left, std::string_view right) {
  if (left.empty() || right.empty()) return 0;
  return hash_pair(code_point(character_before(left, left.size())), code_point(character_at(right, 0))) >>
         (64 - kSeamBits);
}

void refuse_unsupported(const Component& model) {
  // Old files leave the type out. Of those, only BPE has this field.
  if (!model.has("type") && !model.json().contains("dropout")) throw InputError("the model is not BPE");
  if (model.text("type", "BPE") != "BPE") throw model.unsupported();
  if (model.has("dropout") && model.json()["dropout"] != 0) throw model.unsupported("with dropout");
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model.text(affix, "").empty()) throw model.unsupported(format_text("with {}", affix));
  }
}

}  // namespace

Bpe::Bpe(const Component& model, Vocabulary vocabulary, const MergeList& merges)
    : vocabulary_(std::move(vocabulary)),
      merges_(2 * merges.size() + 1),
      seams_(size_t{1} << kSeamBits),
      fuse_unknown_(model.flag("fuse_unk", false)),
      ignore_merges_(model.flag("ignore_merges", false)) {
  refuse_unsupported(model);
  if (vocabulary_.size() == 0) throw InputError("the model's vocab is empty");

  for (size_t rank = 0; rank < merges.size(); ++rank) {
    const auto id_of = [&](std::string_view token) {
      if (const auto id = vocabulary_.id_of(token)) return *id;
      throw InputError("merge {} needs the token '{}', which the vocab lacks", rank + 1, token);
    };
    const int32_t left = id_of(merges.left(rank));
    const int32_t right = id_of(merges.right(rank));
    merges_[slot_of(left, right)] = {left, right, static_cast<uint32_t>(rank), id_of(merges.joined(rank))};
    seams_[seam_between(merges.left(rank), merges.right(rank))] = true;
  }

  for (char32_t code = 0; code < character_ids_.size(); ++code) {
    std::string character;
    append_code_point(character, code);
    character_ids_[code] = vocabulary_.id_of(character).value_or(kNone);
  }
  byte_ids_.fill(kNone);
  if (model.flag("byte_fallback", false)) {
    for (size_t byte = 0; byte < byte_ids_.size(); ++byte) {
      byte_ids_[byte] = vocabulary_.id_of(format_text("<0x{:02X}>", byte)).value_or(kNone);
    }
  }
  if (model.has("unk_token")) unknown_id_ = vocabulary_.id_of(model.text("unk_token")).value_or(kNone);
}

void Bpe::encode(std::string_view word, Workspace& workspace, std::vector<int32_t>& ids) const {
  if (ignore_merges_) {
    if (const auto whole = vocabulary_.id_of(word)) {
      ids.push_back(*whole);
      return;
    }
  }
  workspace.characters.clear();
  append_characters(word, workspace.characters);
  // Without a pre-tokenizer a whole text is one word. Cutting it where no merge can reach across changes nothing,
  // and keeps the queue in the cache.
  for (std::span<const int32_t> rest = workspace.characters; !rest.empty();) {
    size_t length = std::min(rest.size(), kShortWord);
    while (length < rest.size() && may_join(rest[length - 1], rest[length])) ++length;
    merge(rest.first(length), workspace, ids);
    rest = rest.subspan(length);
  }
}

bool Bpe::may_join(int32_t left, int32_t right) const {
  return seams_[seam_between(vocabulary_.token_of(left).value_or(""), vocabulary_.token_of(right).value_or(""))];
}

size_t Bpe::slot_of(int32_t left, int32_t right) const {
  const uint64_t hash = hash_pair(static_cast<uint64_t>(left), static_cast<uint64_t>(right));
  size_t slot = ((hash >> 32) * merges_.size()) >> 32;
  while (merges_[slot].left != kNone && (merges_[slot].left != left || merges_[slot].right != right)) {
    if (++slot == merges_.size()) slot = 0;
  }
  return slot;
}

int32_t Bpe::id_of_character(std::string_view character) const {
  const char32_t code = code_point(character);
  return code < character_ids_.size() ? character_ids_[code] : vocabulary_.id_of(character).value_or(kNone);
}

// Like the tokenizers library, this leaves out a character that has no token where the model has no unk_token.
void Bpe::append_characters(std::string_view word, std::vector<int32_t>& ids) const {
  const auto byte_id = [&](char byte) { return byte_ids_[static_cast<uint8_t>(byte)]; };
  bool after_unknown = false;
  for (size_t at = 0; at < word.size();) {
    const std::string_view character = character_at(word, at);
    at += character.size();
    const bool fused = std::exchange(after_unknown, false) && fuse_unknown_;
    if (const int32_t id = id_of_character(character); id != kNone) {
      ids.push_back(id);
    } else if (std::ranges::none_of(character, [&](char byte) { return byte_id(byte) == kNone; })) {
      for (const char byte : character) ids.push_back(byte_id(byte));
    } else if (unknown_id_) {
      if (*unknown_id_ == kNone) throw InputError("the tokenizer has no token for '{}', nor its unk_token", character);
      if (!fused) ids.push_back(*unknown_id_);
      after_unknown = true;
    }
  }
}

void Bpe::merge(std::span<const int32_t> characters, Workspace& workspace, std::vector<int32_t>& ids) const {
  auto& symbols = workspace.symbols;
  auto& queue = workspace.queue;
  const auto symbol = [&](int32_t position) -> Workspace::Symbol& { return symbols[static_cast<size_t>(position)]; };
  const auto offer_pair = [&](int32_t position) {
    Workspace::Symbol& left = symbol(position);
    const Merge found = left.next == kNone ? Merge() : merges_[slot_of(left.id, symbol(left.next).id)];
    left.rank = found.rank;
    left.merged = found.merged;
    if (found.rank == kNoRank) return;
    queue.push_back(static_cast<uint64_t>(found.rank) << 32 | static_cast<uint64_t>(position));
    std::ranges::push_heap(queue, std::greater());
  };

  const auto count = static_cast<int32_t>(characters.size());
  symbols.clear();
  for (int32_t at = 0; at < count; ++at) {
    symbols.push_back({characters[static_cast<size_t>(at)], at - 1, at + 1 < count ? at + 1 : kNone, kNoRank, kNone});
  }
  for (int32_t at = 0; at + 1 < count; ++at) offer_pair(at);

  while (!queue.empty()) {
    std::ranges::pop_heap(queue, std::greater());
    const auto rank = static_cast<uint32_t>(queue.back() >> 32);
    const auto position = static_cast<int32_t>(queue.back() & UINT32_MAX);
    queue.pop_back();
    Workspace::Symbol& left = symbol(position);
    if (left.rank != rank) continue;  // One of the pair has merged since it was offered.

    Workspace::Symbol& right = symbol(left.next);
    right.rank = kNoRank;
    left.id = left.merged;
    left.next = right.next;
    if (left.next != kNone) symbol(left.next).previous = position;
    offer_pair(position);
    if (left.previous != kNone) offer_pair(left.previous);
  }

  for (int32_t at = 0; at != kNone; at = symbol(at).next) ids.push_back(symbol(at).id);
}

}  // namespace ferrule::text
