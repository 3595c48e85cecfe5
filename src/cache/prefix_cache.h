#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "cache/cache_stats.h"
#include "cache/recurrent_slots.h"

namespace ferrule {

// Gives sequences their blocks in each group, and spares them what any sequence has computed before.
//
// A hit is the deepest position at which every group can resume: the paged group needs all blocks before it, a window
// group those that the next token sees, and the recurrent group a snapshot. Windows and snapshots are not kept for all
// positions, but at each sequence's resume points: the end of its shared start, the last position at which it agrees
// with earlier sequences, and shortly before the end of its prompt.
class PrefixCache {
 public:
  // Without `tiers` nothing is reused.
  PrefixCache(Device& device, CacheBlocks& cache, const std::optional<TierOptions>& tiers);

  // Gives a sequence that has no blocks those that it needs, if that leaves `spare` more. It shares those that it can.
  bool admit(CachedTokens& sequence, int64_t spare);
  // Gives it blocks for the tokens added since, or in a window group at least for its next token. False if there are
  // none.
  bool grow(CachedTokens& sequence);
  // Skips more of its tokens, if some tier has them by now. False if it must be called again before any is computed.
  // Should a tier fail to deliver, the sequence starts over.
  bool reuse(CachedTokens& sequence);
  // Whether the follower should wait for tokens that the leader is about to compute. The leader then leaves what the
  // follower needs to resume.
  bool await(const CachedTokens& follower, CachedTokens& leader) const;

  // Finds room for computing up to that many of its next tokens; perhaps for none.
  std::vector<Segment> prepare(CachedTokens& sequence, int64_t count);
  // After the device was told to compute all the segments that were prepared, with their tokens together.
  void advance(CachedTokens& sequence, int64_t count);
  // Its computed tokens up to this position are final. Only now do their blocks and snapshots get names, and do windows
  // move on.
  void commit(CachedTokens& sequence, int64_t position);

  // Call before release() for a sequence that will be admitted again.
  void pause(CachedTokens& sequence);
  void release(CachedTokens& sequence);
  // Nothing that is on the device now will be found again.
  void forget();

  bool saving() const { return store_.saving(); }
  void save_some(bool idle) { store_.save_some(idle); }
  // Fills in the hits, and the blocks of the first group.
  void report(CacheStats& stats) const;
  const BlockStore& store() const { return store_; }

 private:
  // Fewer tokens are computed as fast as a block is copied.
  static constexpr int64_t kWorthCopying = 8;

  // In prefix_cache.cpp: the blocks of a sequence.
  void extend_keys(CachedTokens& sequence) const;
  int64_t blocks_wanted(size_t group, const CachedTokens& sequence, int64_t position) const;
  bool has_room(const CachedTokens& sequence, int64_t spare) const;
  void extend_table(size_t group, CachedTokens& sequence, int64_t size);
  void slide_window(size_t group, CachedTokens& sequence);
  void release_blocks(CachedTokens& sequence);
  void choose_resume_points(CachedTokens& sequence) const;
  void touch_resume_points(const CachedTokens& sequence);

  // In prefix_hits.cpp: finding and fetching a hit.
  std::pair<int64_t, int64_t> blocks_to_resume(size_t group, int64_t position) const;
  bool can_resume(const CachedTokens& sequence, int64_t position, Tier slowest) const;
  void find_hit(CachedTokens& sequence) const;
  void share_paged_blocks(CachedTokens& sequence);
  bool fetch_paged_blocks(CachedTokens& sequence);
  bool fetch_group(size_t group, CachedTokens& sequence);
  bool resume_at_hit(CachedTokens& sequence);
  void skip_to(CachedTokens& sequence, int64_t position, Tier tier);
  void copy_similar_blocks(CachedTokens& sequence);

  BlockStore store_;
  RecurrentSlots slots_;
  // A direct-mapped table of the keys of recent blocks, which shows where prompts part even after the blocks are gone.
  std::vector<uint64_t> seen_;
  std::array<int64_t, 3> hits_ = {};  // by tier
};

}  // namespace ferrule
