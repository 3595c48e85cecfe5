#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/runtime.h"
#include "train/trainer.h"

namespace ferrule {

enum class Recompute : uint8_t { IfNeeded, Always, Never };

struct PlannedPasses {
  PassPlan passes;
  MemoryPlan memory;
  std::vector<int64_t> graph_sizes;  // the commonest sizes of micro-batches, worth capturing before step 1
};

struct TrainingNeeds {
  const Dataset& data;
  const Dataset* evaluation_data;
  const TrainSettings& settings;
  StepOrder& order;
  Recompute recompute = Recompute::IfNeeded;
  std::optional<PassPlan> preferred;  // a checkpoint's, which gives the same bits
  StepShare share;
};

// The fastest plan that fits: whole steps, then smaller micro-batches, then recomputation, then offload.
// If none does, the smallest.
PlannedPasses plan_training(Runtime& runtime, const TrainingNeeds& needs);
PlannedPasses plan_evaluation(Runtime& runtime, const Dataset& data);

}  // namespace ferrule
