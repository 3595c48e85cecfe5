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

// Up to the model's own; 0 if none fits. It changes what the runtime last chose.
int64_t longest_context(Runtime& runtime, bool may_spread);

}  // namespace ferrule
