#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cache/cached_tokens.h"
#include "cache/lower_tiers.h"

namespace ferrule {

// Each group's pool of blocks on the device, with the tiers below it.
class BlockStore {
 public:
  // Without `tiers` nothing is reused.
  BlockStore(Device& device, CacheBlocks& cache, const std::optional<TierOptions>& tiers);

  std::span<const StateGroup> groups() const { return groups_; }
  bool has_paged() const { return !groups_.empty() && groups_.front().is_paged(); }
  bool has_recurrent() const { return !groups_.empty() && groups_.back().is_recurrent(); }
  bool only_paged() const { return groups_.size() == 1 && has_paged(); }
  bool reuses() const { return tiers_.has_value(); }

  BlockPool& pool(size_t group) { return pools_[group]; }
  const BlockPool& pool(size_t group) const { return pools_[group]; }
  LowerTiers& tiers() { return *tiers_; }
  void copy(size_t group, CacheBlocks::Move move) { cache_.copy(group, move); }

  // That many must be available. What they held goes to RAM, where it pushes out nothing that is `needed`.
  std::vector<int32_t> take(size_t group, int64_t count, std::span<const BlockKey> needed = {});
  bool has(size_t group, const BlockKey& key, Tier slowest) const;
  // Names a held block that the sequence has filled, and returns the block that it holds now: the known one, if
  // another had the same tokens first.
  int32_t name_block(size_t group, const CachedTokens& sequence, int64_t index, int32_t block);
  // For the block or snapshot that ends at this whole number of blocks.
  void want_saved(size_t group, const CachedTokens& sequence, int64_t position);
  // Lets go of a table's blocks, so that its end is dropped first.
  void release(size_t group, BlockTable& table, int64_t kept_size = 0);

  bool saving() const { return tiers_ && tiers_->saving(); }
  void save_some(bool idle);

 private:
  CacheBlocks& cache_;
  std::span<const StateGroup> groups_;
  bool fast_prefill_;
  std::vector<BlockPool> pools_;
  std::optional<LowerTiers> tiers_;
};

}  // namespace ferrule
