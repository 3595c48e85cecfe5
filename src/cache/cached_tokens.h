#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "backend/kernels/attention.h"
#include "cache/block_key.h"
#include "cache/disk_cache.h"

namespace ferrule {

// The blocks of one sequence in one group, by position.
struct BlockTable {
  std::vector<int32_t> blocks;
  int64_t first = 0;  // those before it have left the window, and are no longer the sequence's

  void fields(auto& io) { io(blocks, first); }
};

// Consecutive tokens that a recurrent layer takes in one go, from the state in one slot to that in another.
struct Segment {
  int64_t tokens = 0;
  int32_t source = 0;
  int32_t target = 0;
};

// The slots that one sequence holds in the recurrent group.
struct RecurrentState {
  std::optional<int32_t> slot;                           // with the state after its computed tokens
  bool frozen = false;                                   // that slot is a snapshot, so the next state goes to another
  std::vector<int32_t> sources;                          // snapshots that the step being prepared reads
  std::vector<std::pair<int64_t, int32_t>> uncommitted;  // snapshots that have no name yet, with their positions
  int64_t rolling = 0;                                   // the position of its rolling snapshot, if it has one
};

enum class Tier : uint8_t { Device, Memory, Disk };

// A sequence's tokens, and how much of their state is in the cache.
struct CachedTokens {
  static constexpr int64_t kBlock = kernel::kCacheBlockTokens;

  // Its owner sets these.
  std::vector<int32_t> tokens;
  // keys[0] stands for the weights, the adapter and the settings. The cache adds keys[i + 1] for full block i.
  std::vector<BlockKey> keys;
  int64_t needed_from = INT64_MAX;  // the hidden states from this position on are read, so no cache may skip them
  int64_t shared_length = 0;        // of a start that other sequences are likely to have
  int64_t prompt_length = 0;        // if a later sequence may continue this one

  int64_t computed = 0;
  int64_t committed = 0;           // of the computed tokens: those that are final, and that others may therefore reuse
  std::vector<BlockTable> tables;  // for each group; empty for the recurrent one
  RecurrentState recurrent;
  // Whole numbers of blocks at which others are likely to resume, so that snapshots and windows are kept there.
  std::vector<int64_t> resume_points;
  int64_t paused_at = 0;  // where it was last preempted
  DiskCache::Time started;

  // A hit in the prefix cache that is being fetched.
  struct Hit {
    int64_t position = 0;
    int64_t paged_blocks = 0;  // the first of its table that have their values, which may be ahead of `computed`
    Tier slowest = Tier::Device;
    int64_t ceiling = INT64_MAX;  // a deeper one failed
    bool searched_disk = false;
    int64_t known = 0;  // how far the paged group has its tokens, whether or not the other groups do
  } hit;

  int64_t remaining() const { return std::ssize(tokens) - computed; }
  // The last token is always computed, since its hidden state is needed.
  int64_t skippable() const { return std::min<int64_t>(needed_from, std::ssize(tokens) - 1); }
  // Those of the block, as far as they come before `end`.
  std::span<const int32_t> tokens_in(int64_t index, int64_t end) const {
    return std::span(tokens).subspan(index * kBlock, std::min(kBlock, end - index * kBlock));
  }
  // Names the state after that many tokens, and the block that has the last of them.
  BlockKey key_at(int64_t position) const {
    const int64_t index = position / kBlock;
    return position % kBlock == 0 ? keys[index] : keys[index].then(tokens_in(index, position));
  }
};

}  // namespace ferrule
