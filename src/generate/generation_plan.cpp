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

int64_t window_blocks(const GenerationPlan& plan, const StateGroup& group) {
  const int64_t chunk = ceil_div(std::min(plan.step_tokens, kLongestWindowChunk), kernel::kCacheBlockTokens);
  const int64_t resumed = std::min(plan.resume_points * group.blocks_behind(), kMostResumeBlocks);
  const int64_t spare = std::max(chunk + resumed, plan.cache_blocks / kPagedBlocksForASpare);
  return std::min(plan.cache_blocks, plan.sequences * (group.blocks_behind() + 1) + spare);
}

}  // namespace

std::vector<StateGroup> GenerationPlan::groups(std::span<const MixerState> states, DType dtype) const {
  std::vector<StateGroup> all = group_states(states, cache_type(dtype));
  for (StateGroup& group : all) {
    group.blocks = group.is_paged()    ? cache_blocks
                   : group.is_window() ? window_blocks(*this, group)
                                       : sequences + resume_points;
  }
  return all;
}

}  // namespace ferrule
