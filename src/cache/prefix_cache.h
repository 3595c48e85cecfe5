#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "cache/cache_stats.h"
#include "cache/lower_tiers.h"

namespace ferrule {

// A sequence's tokens, and how much of their state is in the KV cache.
struct CachedTokens {
  std::vector<int32_t> tokens;
  int64_t computed = 0;
  std::vector<int32_t> blocks;
  // keys[0] stands for the weights, the adapter and the settings, and keys[i + 1] for full block i.
  std::vector<BlockKey> keys;
  DiskCache::Time started;
  int64_t needed_from = INT64_MAX;  // the hidden states from this position on are read, so no cache may skip them

  int64_t remaining() const { return std::ssize(tokens) - computed; }
  int64_t skippable() const { return std::min<int64_t>(needed_from, std::ssize(tokens) - 1); }
};

// Gives sequences their blocks, and spares them what any sequence has computed before. A sequence's last token is never
// spared, since its hidden state is needed.
class PrefixCache {
 public:
  struct Reused {
    int64_t tokens = 0;
    bool more = false;  // call again before computing anything
  };

  // Without `tiers` nothing is reused.
  PrefixCache(Device& device, CacheBlocks& cache, int64_t blocks, const std::optional<TierOptions>& tiers);

  // Gives a sequence that has no blocks enough for its tokens, if that leaves `spare` more. It shares those that it
  // can.
  bool admit(CachedTokens& sequence, int64_t spare);
  // Gives it blocks for the tokens added since. False if there are none.
  bool grow(CachedTokens& sequence);
  // Skips more of its tokens, if some tier has them by now.
  Reused reuse(CachedTokens& sequence);
  // The key of the block that it would compute next, if another sequence could share that.
  std::optional<BlockKey> next_key(const CachedTokens& sequence) const;
  // After the device was told to compute that many more of its tokens.
  void advance(CachedTokens& sequence, int64_t count);
  void release(CachedTokens& sequence);

  bool saving() const { return tiers_ && tiers_->saving(); }
  void save_some(bool idle);
  // Fills in the blocks and the hits.
  void report(CacheStats& stats) const;

 private:
  int64_t reusable_blocks(const CachedTokens& sequence) const;
  void extend_keys(CachedTokens& sequence) const;
  int64_t share_blocks(CachedTokens& sequence);
  int64_t copy_similar_block(CachedTokens& sequence);
  void want_saved(const CachedTokens& sequence, int64_t index);

  CacheBlocks& cache_;
  BlockPool pool_;
  std::optional<LowerTiers> tiers_;
  int64_t device_hits_ = 0;
  int64_t memory_hits_ = 0;
  int64_t disk_hits_ = 0;
};

}  // namespace ferrule
