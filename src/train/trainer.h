#pragma once

#include <cstdint>
#include <optional>

#include "train/optimizer.h"
#include "train/schedule.h"
#include "train/steps.h"
#include "train/token_loss.h"

namespace ferrule {

// All of these change the result.
struct TrainSettings {
  Batching batching;
  Schedule schedule;
  std::optional<double> embedding_learning_rate;
  double weight_decay = 0.01;
  double max_grad_norm = 1;  // 0 clips nothing
};

// With the masters and moments, all that the next step depends on.
struct TrainState {
  int64_t step = 0;
  StepOrder::Cursor cursor;
  int64_t skipped = 0;
  int64_t skipped_in_a_row = 0;
  int64_t loss_scale_halvings = 0;
};

struct StepResult {
  double loss = 0;
  double grad_norm = 0;  // before clipping
  double learning_rate = 0;
  int64_t tokens = 0;
  bool applied = false;
};

// Takes optimizer steps. A step is applied whole, or, if its loss or gradients are not finite, skipped.
class Trainer {
 public:
  Trainer(Context& context, Model& model, DType dtype, const TrainSettings& settings, StepOrder& order, PassPlan plan);

  // Goes through all that a step of such micro-batches launches, without running it.
  void rehearse(std::span<const int64_t> micro_batch_tokens);
  // If it throws, such as Interrupted or CaptureError, the state and weights are as they were.
  StepResult step();

  TrainState state;
  Optimizer optimizer;
  TokenLoss loss;

 private:
  Context& context_;
  DType dtype_;
  TrainSettings settings_;
  StepOrder& order_;
};

}  // namespace ferrule
