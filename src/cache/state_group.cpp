#include "cache/state_group.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace ferrule {

int64_t stored_width(const MixerState& state, DType dtype) {
  if (state.kind == MixerState::Kind::Recurrent) return round_up<int64_t>(state.width, 4);
  if (dtype != DType::U8) return state.width;
  if (state.head_dim == 0)
    throw InputError("this architecture caches a compressed latent, which has no 8-bit form; leave out --kv-bits 8");
  return kernel::quantized_cache_cols(state.width, state.head_dim);
}

size_t block_bytes_of(const MixerState& state, DType dtype) {
  const bool recurrent = state.kind == MixerState::Kind::Recurrent;
  return stored_width(state, dtype) * (recurrent ? sizeof(float) : kernel::kCacheBlockTokens * size_of(dtype));
}

std::vector<StateGroup> group_states(std::span<const MixerState> states, DType dtype) {
  std::vector<StateGroup> groups;
  for (const MixerState& state : states) {
    const size_t index = group_of(state, groups);
    if (index == groups.size()) groups.push_back({state.kind, state.window});
    groups[index].block_bytes += block_bytes_of(state, dtype);
  }
  std::ranges::sort(groups, {}, [](const StateGroup& group) { return std::pair(group.kind, group.window); });
  return groups;
}

size_t group_of(const MixerState& state, std::span<const StateGroup> groups) {
  const auto has_state = [&](const StateGroup& group) {
    return group.kind == state.kind && group.window == state.window;
  };
  return std::ranges::find_if(groups, has_state) - groups.begin();
}

}  // namespace ferrule
