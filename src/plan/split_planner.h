#pragma once

#include <span>

#include "generate/generation_plan.h"
#include "plan/runtime.h"

namespace ferrule {

// As Runtime::choose, for a model that is split: the first of these sizes of steps with which some split fits, and the
// fastest such split. If none does, the last size, and the split that lacks least.
Runtime::Choice choose_split(Runtime& runtime, GenerationPlan shape, std::span<const int64_t> step_sizes);

}  // namespace ferrule
