#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/state_group.h"

namespace ferrule {

// The sizes that bound a scheduler's memory.
struct GenerationPlan {
  int64_t context = 0;       // of one sequence: prompt and answer together
  int64_t cache_blocks = 0;  // of the paged group; enough for a context at least
  int64_t sequences = 1;     // that run at once
  int64_t step_tokens = 0;   // more than there are sequences
  bool quantize_cache = false;
  int64_t adapter_slots = 0;
  int64_t adapter_rank = 0;
  bool scores_prompts = false;  // whether requests may ask for that
  int64_t resume_points = 0;    // whose snapshots and windows have room beside those of the running sequences

  DType cache_type(DType dtype) const { return quantize_cache ? DType::U8 : dtype; }
  // The groups of all the states of a model of that type, with the blocks that each gets.
  std::vector<StateGroup> groups(std::span<const MixerState> states, DType dtype) const;
  // The same blocks, with only the bytes that one stage of a pipeline holds of each.
  std::vector<StateGroup> stage_groups(std::span<const MixerState> states, std::span<const MixerState> of_stage,
                                       DType dtype) const;
};

}  // namespace ferrule
