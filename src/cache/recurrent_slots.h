#pragma once

#include <cstdint>
#include <vector>

#include "cache/block_store.h"

namespace ferrule {

// The slots of the recurrent group. Between steps a running sequence holds one, and the others keep snapshots: states
// after a whole number of blocks, named by that block's key. No state is ever copied on the device. A slot becomes a
// snapshot when its sequence goes on in another, and a sequence resumes by reading from the snapshot's slot.
//
// Snapshots are taken at a sequence's resume points. Beyond them it has one rolling snapshot, at the last block
// boundary at which a step ended, from which the next turn or a repeated request can go on.
//
// For a model without recurrent state, all of this does nothing.
class RecurrentSlots {
 public:
  static constexpr size_t kMostSegments = 4;

  explicit RecurrentSlots(BlockStore& store) : store_(store), group_(store.groups().size() - 1) {}

  // Gives it a slot if it has none. False if none is available.
  bool reserve(CachedTokens& sequence);
  // Has it hold this snapshot in place of a slot of its own, and takes over the caller's hold.
  void resume(CachedTokens& sequence, int32_t slot, bool frozen);
  // Cuts up to that many of its next tokens at its resume points. Empty if it must wait a step for a slot.
  std::vector<Segment> prepare(CachedTokens& sequence, int64_t count);
  // These follow the changes of `computed` and of `committed`.
  void advance(CachedTokens& sequence);
  void commit(CachedTokens& sequence);
  // Makes its present state a snapshot, wherever in a block that is.
  void pause(CachedTokens& sequence);
  void release(CachedTokens& sequence);

 private:
  BlockPool& pool() { return store_.pool(group_); }
  bool unfreeze(RecurrentState& state);
  void drop_rolling(CachedTokens& sequence);

  BlockStore& store_;
  size_t group_;
  int64_t sequences_ = 0;  // that hold a slot
  int64_t rolling_ = 0;    // of them, those with a rolling snapshot
};

}  // namespace ferrule
