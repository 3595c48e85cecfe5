#include "cache/block_pool.h"

#include <algorithm>

#include "core/error.h"

namespace ferrule {

BlockPool::Taken BlockPool::take() {
  if (available() == 0) throw Error("all {} blocks of the cache are in use", count_);
  if (std::ssize(blocks_) < count_ && unheld(Worth::Nothing).empty()) {
    unheld(Worth::Nothing).push_front(static_cast<int32_t>(blocks_.size()));
    blocks_.push_back({.place = unheld(Worth::Nothing).begin()});
  }
  const int32_t index = std::ranges::find_if_not(unheld_, std::ranges::empty)->front();
  const Taken taken{index, blocks_[index].key, blocks_[index].worth};
  hold(index);
  forget(index);
  return taken;
}

void BlockPool::hold(int32_t block) {
  if (blocks_[block].holders++ > 0) return;
  unheld(blocks_[block].worth).erase(blocks_[block].place);
  ++held_;
}

void BlockPool::release(int32_t block, Worth worth) {
  Block& own = blocks_[block];
  if (own.findable()) own.worth = std::max(own.worth, worth);
  if (--own.holders > 0) return;
  std::list<int32_t>& line = unheld(own.worth);
  own.place = line.insert(own.findable() ? line.end() : line.begin(), block);
  --held_;
}

void BlockPool::touch(int32_t block) {
  hold(block);
  release(block);
}

bool BlockPool::name(int32_t block, const BlockKey& key) {
  if (blocks_[block].key || !by_key_.emplace(key, block).second) return false;
  blocks_[block].key = key;
  return true;
}

void BlockPool::describe(int32_t block, const BlockKey& parent, std::span<const int32_t> tokens) {
  if (blocks_[block].description || find_similar(parent, tokens).shared_tokens == std::ssize(tokens)) return;
  blocks_[block].description = by_tokens_.insert({{parent, {tokens.begin(), tokens.end()}}, block}).first;
}

void BlockPool::forget(int32_t block) {
  hold(block);
  Block& own = blocks_[block];
  if (own.key) by_key_.erase(*own.key);
  if (own.description) by_tokens_.erase(*own.description);
  own = {.holders = own.holders};
  release(block);
}

void BlockPool::forget_all() {
  for (int32_t block = 0; block < std::ssize(blocks_); ++block) forget(block);
}

bool BlockPool::only_full_worth_left() const {
  return std::ssize(blocks_) == count_ && std::ranges::all_of(std::span(unheld_).first(2), std::ranges::empty);
}

std::optional<int32_t> BlockPool::find(const BlockKey& key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? std::optional(found->second) : std::nullopt;
}

BlockPool::Similar BlockPool::find_similar(const BlockKey& parent, std::span<const int32_t> tokens) const {
  Similar best;
  const auto consider = [&](Descriptions::const_iterator entry) {
    const auto& [own_parent, own_tokens] = entry->first;
    const int64_t shared = std::ranges::mismatch(tokens, own_tokens).in1 - tokens.begin();
    if (own_parent == parent && shared > best.shared_tokens) best = {entry->second, shared};
  };
  // In sorted order, the longest common start is that of a neighbour.
  const auto next = by_tokens_.lower_bound({parent, {tokens.begin(), tokens.end()}});
  if (next != by_tokens_.end()) consider(next);
  if (next != by_tokens_.begin()) consider(std::prev(next));
  return best;
}

}  // namespace ferrule
