#include "cache/block_pool.h"

#include <algorithm>

#include "core/error.h"

namespace ferrule {

BlockPool::Taken BlockPool::take() {
  if (available() == 0) throw Error("all {} blocks of the cache are in use", count_);
  if (std::ssize(blocks_) < count_ && (unheld_.empty() || blocks_[unheld_.front()].findable())) {
    unheld_.push_front(static_cast<int32_t>(blocks_.size()));
    blocks_.push_back({.place = unheld_.begin()});
  }
  const int32_t index = unheld_.front();
  hold(index);
  Block& block = blocks_[index];
  if (block.key) by_key_.erase(*block.key);
  if (block.description) by_tokens_.erase(*block.description);
  block.description.reset();
  return {index, std::exchange(block.key, std::nullopt)};
}

void BlockPool::hold(int32_t block) {
  if (blocks_[block].holders++ > 0) return;
  unheld_.erase(blocks_[block].place);
  ++held_;
}

void BlockPool::release(int32_t block) {
  Block& own = blocks_[block];
  if (--own.holders > 0) return;
  own.place = unheld_.insert(own.findable() ? unheld_.end() : unheld_.begin(), block);
  --held_;
}

void BlockPool::name(int32_t block, const BlockKey& key) {
  if (by_key_.emplace(key, block).second) blocks_[block].key = key;
}

void BlockPool::describe(int32_t block, const BlockKey& parent, std::span<const int32_t> tokens) {
  if (find_similar(parent, tokens).shared_tokens == std::ssize(tokens)) return;
  blocks_[block].description = by_tokens_.insert({{parent, {tokens.begin(), tokens.end()}}, block}).first;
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
