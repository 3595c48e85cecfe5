#include "cache/recurrent_slots.h"

#include <algorithm>
#include <utility>

namespace ferrule {
namespace {

constexpr int64_t kBlock = CachedTokens::kBlock;

bool is_resume_point(const CachedTokens& sequence, int64_t position) {
  return std::ranges::binary_search(sequence.resume_points, position);
}

}  // namespace

bool RecurrentSlots::reserve(CachedTokens& sequence) {
  if (!store_.has_recurrent() || sequence.recurrent.slot) return true;
  if (pool().available() == 0) return false;
  resume(sequence, store_.take(group_, 1, std::span(sequence.keys).subspan(1)).front(), false);
  return true;
}

void RecurrentSlots::resume(CachedTokens& sequence, int32_t slot, bool frozen) {
  sequence.recurrent = {.slot = slot, .frozen = frozen};
  ++sequences_;
}

// Moves on to another slot. If there is none, the snapshot is overwritten, unless others still have to read it.
bool RecurrentSlots::unfreeze(RecurrentState& state) {
  const int32_t snapshot = *state.slot;
  if (pool().available() > 0) {
    state.sources.push_back(snapshot);
  } else {
    pool().release(snapshot);
    if (pool().available() == 0) {
      pool().hold(snapshot);
      return false;
    }
  }
  state.slot = store_.take(group_, 1).front();
  state.frozen = false;
  return true;
}

std::vector<Segment> RecurrentSlots::prepare(CachedTokens& sequence, int64_t count) {
  if (!store_.has_recurrent()) return {{count}};
  RecurrentState& state = sequence.recurrent;
  if (!reserve(sequence)) return {};
  int32_t source = *state.slot;
  if (state.frozen && !unfreeze(state)) return {};

  int64_t position = sequence.computed;
  int64_t end = position + count;
  // Chunks of a long prompt end on a block, so that what was computed of it outlasts a cancellation.
  if (store_.reuses() && count < sequence.remaining() && count >= kBlock) end -= end % kBlock;
  std::vector<Segment> segments;
  for (const int64_t point : sequence.resume_points) {
    if (point <= position || point >= end || pool().available() == 0) continue;
    if (segments.size() + 1 == kMostSegments) {
      end = point;
      break;
    }
    segments.push_back({point - position, source, *state.slot});
    state.uncommitted.emplace_back(point, *state.slot);
    source = *std::exchange(state.slot, store_.take(group_, 1).front());
    position = point;
  }
  segments.push_back({end - position, source, *state.slot});
  return segments;
}

void RecurrentSlots::advance(CachedTokens& sequence) {
  RecurrentState& state = sequence.recurrent;
  for (const int32_t slot : std::exchange(state.sources, {})) pool().release(slot);
  if (!state.slot || !store_.reuses() || sequence.computed % kBlock != 0) return;
  // Rolling snapshots spare the fewest tokens, so they get at most half of the slots that sequences leave.
  const bool may_roll = state.rolling > 0 || 2 * rolling_ < pool().count() - sequences_;
  if (!may_roll && !is_resume_point(sequence, sequence.computed)) return;
  pool().hold(*state.slot);
  state.uncommitted.emplace_back(sequence.computed, *state.slot);
  state.frozen = true;
}

void RecurrentSlots::commit(CachedTokens& sequence) {
  RecurrentState& state = sequence.recurrent;
  while (!state.uncommitted.empty() && state.uncommitted.front().first <= sequence.committed) {
    const auto [position, slot] = state.uncommitted.front();
    state.uncommitted.erase(state.uncommitted.begin());
    drop_rolling(sequence);
    const bool is_new = pool().name(slot, sequence.key_at(position));
    pool().release(slot);
    if (is_resume_point(sequence, position)) {
      store_.want_saved(group_, sequence, position);
    } else if (is_new) {
      state.rolling = position;
      ++rolling_;
    }
  }
}

// Its slot is then the next to be taken, and so pushes out no other snapshot.
void RecurrentSlots::drop_rolling(CachedTokens& sequence) {
  const int64_t position = std::exchange(sequence.recurrent.rolling, 0);
  if (position == 0) return;
  --rolling_;
  const auto slot = pool().find(sequence.key_at(position));
  if (slot && !pool().is_held(*slot) && !is_resume_point(sequence, position)) pool().forget(*slot);
}

void RecurrentSlots::pause(CachedTokens& sequence) {
  if (sequence.recurrent.slot) pool().name(*sequence.recurrent.slot, sequence.key_at(sequence.computed));
}

void RecurrentSlots::release(CachedTokens& sequence) {
  if (!sequence.recurrent.slot) return;
  const RecurrentState state = std::exchange(sequence.recurrent, {});
  --sequences_;
  if (state.rolling > 0) {
    --rolling_;
    store_.want_saved(group_, sequence, state.rolling);
  }
  for (const int32_t slot : state.sources) pool().release(slot);
  for (const auto& [position, slot] : state.uncommitted) pool().release(slot);
  pool().release(*state.slot);
}

}  // namespace ferrule
