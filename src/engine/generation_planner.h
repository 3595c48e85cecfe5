#pragma once

#include "engine/runtime.h"
#include "generate/generator.h"

namespace ferrule {

struct PlannedGeneration {
  GenerationPlan generation;
  MemoryPlan memory;
};

// The largest prefill chunks that fit beside a cache of `context` tokens. If none do, the smallest.
PlannedGeneration plan_generation(Runtime& runtime, int64_t context, int64_t longest_prompt);

}  // namespace ferrule
