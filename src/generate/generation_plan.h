#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace ferrule {

// The sizes that bound a scheduler's memory.
struct GenerationPlan {
  int64_t context = 0;       // of one sequence: prompt and answer together
  int64_t cache_blocks = 0;  // enough for a context at least
  int64_t sequences = 1;     // that run at once
  int64_t step_tokens = 0;   // more than there are sequences
  bool quantize_cache = false;
  int64_t adapter_slots = 0;
  int64_t adapter_rank = 0;
  bool scores_prompts = false;  // whether requests may ask for that

  DType cache_type(DType dtype) const { return quantize_cache ? DType::U8 : dtype; }
};

}  // namespace ferrule
