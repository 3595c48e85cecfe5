#include "cache/block_store.h"

#include <chrono>

namespace ferrule {
namespace {

constexpr int64_t kBlock = CachedTokens::kBlock;
// A GPU prefills a token in about the time that a disk reads this much, so a snapshot that spares fewer tokens than
// its size implies is not worth a file.
constexpr size_t kDiskBytesPerGpuToken = size_t{256} << 10;

}  // namespace

BlockStore::BlockStore(Device& device, CacheBlocks& cache, const std::optional<TierOptions>& tiers)
    : cache_(cache), groups_(cache.groups()), fast_prefill_(device.info().accelerator) {
  pools_.reserve(groups_.size());
  for (const StateGroup& group : groups_) pools_.emplace_back(group.blocks);
  if (tiers && !groups_.empty()) tiers_.emplace(device, cache, *tiers);
}

std::vector<int32_t> BlockStore::take(size_t group, int64_t count, std::span<const BlockKey> needed) {
  std::vector<int32_t> blocks;
  std::vector<LowerTiers::Placed> evicted;
  while (std::ssize(blocks) < count) {
    const BlockPool::Taken taken = pools_[group].take();
    blocks.push_back(taken.block);
    if (taken.evicted) evicted.push_back({*taken.evicted, taken.block, taken.worth});
  }
  if (!evicted.empty()) tiers_->keep(group, evicted, needed);
  return blocks;
}

bool BlockStore::has(size_t group, const BlockKey& key, Tier slowest) const {
  return pools_[group].find(key) || (slowest >= Tier::Memory && tiers_->in_memory(group, key)) ||
         (slowest == Tier::Disk && tiers_->on_disk(group, key));
}

int32_t BlockStore::name_block(size_t group, const CachedTokens& sequence, int64_t index, int32_t block) {
  BlockPool& pool = pools_[group];
  if (const auto known = pool.find(sequence.keys[index + 1])) {
    pool.hold(*known);
    pool.release(block);
    return *known;
  }
  pool.name(block, sequence.keys[index + 1]);
  // A recurrent state cannot be resumed inside another sequence's block.
  if (!has_recurrent()) pool.describe(block, sequence.keys[index], sequence.tokens_in(index, INT64_MAX));
  want_saved(group, sequence, (index + 1) * kBlock);
  return block;
}

void BlockStore::want_saved(size_t group, const CachedTokens& sequence, int64_t position) {
  const StateGroup& own = groups_[group];
  if (own.is_recurrent() && fast_prefill_ && position * kDiskBytesPerGpuToken < own.block_bytes) return;
  // A block is useless without those before it, so they must count as used later.
  tiers_->want_saved(group, sequence.key_at(position), sequence.started - std::chrono::microseconds(position / kBlock));
}

void BlockStore::release(size_t group, BlockTable& table, int64_t kept_size) {
  for (; std::ssize(table.blocks) > kept_size; table.blocks.pop_back()) {
    if (std::ssize(table.blocks) > table.first) pools_[group].release(table.blocks.back());
  }
  table.first = std::min(table.first, kept_size);
}

void BlockStore::save_some(bool idle) {
  if (tiers_) tiers_->save_some(pools_, idle);
}

}  // namespace ferrule
