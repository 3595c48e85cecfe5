#pragma once

#include "generate/scheduler.h"
#include "plan/runtime.h"

namespace ferrule {

struct PlannedGeneration {
  GenerationPlan generation;
  MemoryPlan memory;
};

// Gives `shape` the largest steps that fit, up to `longest_step`. If none do, the smallest.
PlannedGeneration plan_steps(Runtime& runtime, GenerationPlan shape, int64_t longest_step,
                             Runtime::Spread spread = Runtime::Spread::IfNeeded);

// Of a conversation: the end of its system prompt, of its last prompt and of its last answer, and one to spare.
constexpr int64_t kConversationResumePoints = 4;

// For `sequences` that each fill the context.
PlannedGeneration plan_generation(Runtime& runtime, int64_t context, int64_t longest_prompt, int64_t sequences = 1,
                                  bool quantize_cache = false, int64_t resume_points = 0);

// For prompts that are not known yet: the context that was asked for, or else as much of an ample one as fits.
PlannedGeneration plan_conversation(Runtime& runtime, bool quantize_cache);

// Up to the model's own; 0 if none fits. It changes what the runtime last chose.
int64_t longest_context(Runtime& runtime, bool may_spread, bool quantize_cache, int64_t resume_points);

// Reserves and loads what was planned last, on all ranks. The weights' identity is added to a given one.
std::unique_ptr<Scheduler> start_scheduler(Runtime& runtime, const PlannedGeneration& planned,
                                           SchedulerOptions options = {});

}  // namespace ferrule
