#include "cache/prefix_cache.h"

#include <algorithm>
#include <chrono>
#include <ranges>

namespace ferrule {
namespace {

constexpr int64_t kBlock = kernel::kCacheBlockTokens;
// Fewer tokens are computed as fast as a block is copied.
constexpr int64_t kWorthCopying = 8;

int64_t blocks_for(const CachedTokens& sequence) { return ceil_div<int64_t>(std::ssize(sequence.tokens), kBlock); }

// Those of the block, as far as they come before `end`.
std::span<const int32_t> tokens_in(const CachedTokens& sequence, int64_t index, int64_t end) {
  return std::span(sequence.tokens).subspan(index * kBlock, std::min(kBlock, end - index * kBlock));
}

}  // namespace

PrefixCache::PrefixCache(Device& device, CacheBlocks& cache, int64_t blocks, const std::optional<TierOptions>& tiers)
    : cache_(cache), pool_(blocks) {
  if (tiers) tiers_.emplace(device, cache, *tiers);
}

int64_t PrefixCache::reusable_blocks(const CachedTokens& sequence) const {
  return tiers_ ? sequence.skippable() / kBlock : 0;
}

void PrefixCache::extend_keys(CachedTokens& sequence) const {
  const int64_t length = tiers_ ? std::ssize(sequence.tokens) : 0;
  for (int64_t index = std::ssize(sequence.keys) - 1; index < length / kBlock; ++index)
    sequence.keys.push_back(sequence.keys.back().then(tokens_in(sequence, index, length)));
}

bool PrefixCache::admit(CachedTokens& sequence, int64_t spare) {
  extend_keys(sequence);
  sequence.started = DiskCache::Time::clock::now();
  const int64_t shared = share_blocks(sequence);
  if (blocks_for(sequence) - std::ssize(sequence.blocks) + spare > pool_.available()) {
    release(sequence);
    return false;
  }
  device_hits_ += shared;
  for (int64_t index = 0; index < shared / kBlock; ++index) want_saved(sequence, index);
  return grow(sequence);
}

bool PrefixCache::grow(CachedTokens& sequence) {
  if (blocks_for(sequence) - std::ssize(sequence.blocks) > pool_.available()) return false;
  std::vector<LowerTiers::Placed> evicted;
  while (std::ssize(sequence.blocks) < blocks_for(sequence)) {
    const BlockPool::Taken taken = pool_.take();
    sequence.blocks.push_back(taken.block);
    if (taken.evicted) evicted.push_back({*taken.evicted, taken.block});
  }
  if (!evicted.empty()) tiers_->keep(evicted, std::span(sequence.keys).subspan(sequence.computed / kBlock + 1));
  return true;
}

int64_t PrefixCache::share_blocks(CachedTokens& sequence) {
  const int64_t before = sequence.computed;
  for (int64_t index = before / kBlock; index < reusable_blocks(sequence); ++index) {
    const auto block = pool_.find(sequence.keys[index + 1]);
    if (!block) break;
    pool_.hold(*block);
    if (index < std::ssize(sequence.blocks)) {
      pool_.release(std::exchange(sequence.blocks[index], *block));
    } else {
      sequence.blocks.push_back(*block);
    }
    sequence.computed = (index + 1) * kBlock;
  }
  return sequence.computed - before;
}

PrefixCache::Reused PrefixCache::reuse(CachedTokens& sequence) {
  if (!tiers_) return {};
  const int64_t before = sequence.computed;
  for (bool more = true; more;) {
    device_hits_ += share_blocks(sequence);
    std::vector<LowerTiers::Placed> wanted;
    for (int64_t index = sequence.computed / kBlock; index < reusable_blocks(sequence); ++index) {
      if (pool_.find(sequence.keys[index + 1])) break;
      wanted.push_back({sequence.keys[index + 1], sequence.blocks[index]});
    }
    const LowerTiers::Restored restored = tiers_->restore(wanted);
    const int64_t blocks = restored.from_memory + restored.from_disk;
    const int64_t tokens = blocks > 0 ? blocks * kBlock - sequence.computed % kBlock : 0;
    (restored.from_disk > 0 ? disk_hits_ : memory_hits_) += tokens;
    advance(sequence, tokens);
    if (restored.from_disk > 0 && restored.more) return {sequence.computed - before, true};
    more = blocks > 0;
  }
  device_hits_ += copy_similar_block(sequence);
  return {sequence.computed - before};
}

int64_t PrefixCache::copy_similar_block(CachedTokens& sequence) {
  if (sequence.computed >= sequence.skippable()) return 0;
  const int64_t index = sequence.computed / kBlock;
  const BlockPool::Similar similar =
      pool_.find_similar(sequence.keys[index], tokens_in(sequence, index, sequence.skippable()));
  const int64_t gain = similar.shared_tokens - sequence.computed % kBlock;
  if (gain < kWorthCopying) return 0;
  cache_.copy({similar.block, sequence.blocks[index]});
  advance(sequence, gain);
  return gain;
}

std::optional<BlockKey> PrefixCache::next_key(const CachedTokens& sequence) const {
  const int64_t index = sequence.computed / kBlock;
  return index < reusable_blocks(sequence) ? std::optional(sequence.keys[index + 1]) : std::nullopt;
}

void PrefixCache::advance(CachedTokens& sequence, int64_t count) {
  const int64_t first = sequence.computed / kBlock;
  sequence.computed += count;
  if (!tiers_) return;
  extend_keys(sequence);
  for (int64_t index = first; index < sequence.computed / kBlock; ++index) {
    // A twin of a known block stays unnamed, and so is the first to be used again.
    if (pool_.find(sequence.keys[index + 1])) continue;
    pool_.name(sequence.blocks[index], sequence.keys[index + 1]);
    pool_.describe(sequence.blocks[index], sequence.keys[index], tokens_in(sequence, index, sequence.computed));
    want_saved(sequence, index);
  }
}

void PrefixCache::want_saved(const CachedTokens& sequence, int64_t index) {
  // A block is useless without those before it, so they must count as used later.
  tiers_->want_saved(sequence.keys[index + 1], sequence.started - std::chrono::microseconds(index));
}

void PrefixCache::release(CachedTokens& sequence) {
  if (const int64_t last = sequence.computed / kBlock; tiers_ && sequence.computed % kBlock >= kWorthCopying)
    pool_.describe(sequence.blocks[last], sequence.keys[last], tokens_in(sequence, last, sequence.computed));
  for (const int32_t block : std::views::reverse(sequence.blocks)) pool_.release(block);
  sequence.blocks.clear();
  sequence.computed = 0;
}

void PrefixCache::save_some(bool idle) {
  if (tiers_) tiers_->save_some(pool_, idle);
}

void PrefixCache::report(CacheStats& stats) const {
  stats.blocks = pool_.count();
  stats.used_blocks = pool_.count() - pool_.available();
  stats.device_hits = device_hits_;
  stats.memory_hits = memory_hits_;
  stats.disk_hits = disk_hits_;
}

}  // namespace ferrule
