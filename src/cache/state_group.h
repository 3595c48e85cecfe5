#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/kernels/attention.h"
#include "nn/state.h"

namespace ferrule {

// A model's states of one kind and window. They share a pool of numbered blocks, in which a block has the rows of
// kCacheBlockTokens tokens, or in a recurrent group is the slot for one whole state.
struct StateGroup {
  MixerState::Kind kind = MixerState::Kind::Paged;
  int64_t window = 0;
  size_t block_bytes = 0;
  int64_t blocks = 0;

  bool is_paged() const { return kind == MixerState::Kind::Paged; }
  bool is_window() const { return kind == MixerState::Kind::Window; }
  bool is_recurrent() const { return kind == MixerState::Kind::Recurrent; }
  // Of a window: how many blocks before a token's own it can see.
  int64_t blocks_behind() const { return ceil_div(window - 1, kernel::kCacheBlockTokens); }
};

// The elements from one row of a state to the next. A `dtype` of uint8 is the quantized cache; a recurrent state is
// float32 whatever it is. Throws InputError if the state has no such form.
int64_t stored_width(const MixerState& state, DType dtype);
size_t block_bytes_of(const MixerState& state, DType dtype);

// The paged group, then windows by size, then the recurrent group, as far as there are such; all without blocks.
// States without width count too, so all stages of a pipeline have the same groups.
std::vector<StateGroup> group_states(std::span<const MixerState> states, DType dtype);
size_t group_of(const MixerState& state, std::span<const StateGroup> groups);

}  // namespace ferrule
