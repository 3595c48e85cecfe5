#include "generate/generation_plan.h"

#include <algorithm>

namespace ferrule {
namespace {

// A window group holds a chunk of a prompt whole while it is computed. Larger chunks than this are hardly faster, and
// are still taken while some running places are empty.
constexpr int64_t kLongestWindowChunk = 2048;
// Between prompts, resume points have the chunk's room. They get this many blocks more, and with a large cache they and
// the chunk together get a block for each 64 that the paged group has.
constexpr int64_t kMostResumeBlocks = 8;
constexpr int64_t kPagedBlocksForASpare = 64;
// Where window layers are much wider than full ones, as in Gemma 4, those spare blocks would be a large part of the
// cache. So beyond a first allowance they get at most this part of the paged group's bytes, but always a shorter chunk.
constexpr size_t kSpareBytesAllowed = size_t{512} << 20;
constexpr size_t kPagedBytesForASpareByte = 10;
constexpr int64_t kShortestWindowChunk = 1024;

int64_t window_blocks(const GenerationPlan& plan, const StateGroup& group, size_t paged_bytes) {
  const int64_t chunk = ceil_div(std::min(plan.step_tokens, kLongestWindowChunk), kernel::kCacheBlockTokens);
  const int64_t resumed = std::min(plan.resume_points * group.blocks_behind(), kMostResumeBlocks);
  const int64_t wanted = std::max(chunk + resumed, plan.cache_blocks / kPagedBlocksForASpare);
  const size_t bytes = std::max(kSpareBytesAllowed, paged_bytes / kPagedBytesForASpareByte);
  const auto affordable = static_cast<int64_t>(bytes / std::max<size_t>(group.block_bytes, 1));
  const int64_t spare = std::min(wanted, std::max(affordable, kShortestWindowChunk / kernel::kCacheBlockTokens));
  return std::min(plan.cache_blocks, plan.sequences * (group.blocks_behind() + 1) + spare);
}

}  // namespace

std::vector<StateGroup> GenerationPlan::groups(std::span<const MixerState> states, DType dtype) const {
  std::vector<StateGroup> all = group_states(states, cache_type(dtype));
  const size_t paged_bytes = !all.empty() && all.front().is_paged() ? cache_blocks * all.front().block_bytes : 0;
  for (StateGroup& group : all) {
    group.blocks = group.is_paged()    ? cache_blocks
                   : group.is_window() ? window_blocks(*this, group, paged_bytes)
                                       : sequences + resume_points;
  }
  return all;
}

std::vector<StateGroup> GenerationPlan::stage_groups(std::span<const MixerState> states,
                                                     std::span<const MixerState> of_stage, DType dtype) const {
  std::vector<StateGroup> all = groups(states, dtype);
  const std::vector<StateGroup> own = group_states(of_stage, cache_type(dtype));
  for (size_t group = 0; group < all.size(); ++group) all[group].block_bytes = own[group].block_bytes;
  return all;
}

}  // namespace ferrule
