#pragma once

#include <cstdint>
#include <optional>

#include "train/objective.h"
#include "train/optimizer.h"
#include "train/schedule.h"
#include "train/steps.h"
#include "train/weight_check.h"

namespace ferrule {

// All of these change the result. jobs/tables/training.cpp declares the flags that set them.
struct TrainSettings {
  Batching batching;
  Schedule schedule;
  std::optional<double> embedding_learning_rate;
  double weight_decay = 0.01;
  double max_grad_norm = 1;  // 0 clips nothing
  bool decays_embedding = true;
  double adam_beta1 = 0.9;
  double adam_beta2 = 0.999;
  double time_budget = 0;  // if not 0, the run takes so many seconds, and its schedule follows the clock
  ObjectiveSettings objective;
  RouterLossSettings router_losses;
};

// With the masters and moments, all that the next step depends on.
struct TrainState {
  int64_t step = 0;
  StepOrder::Cursor cursor;
  int64_t skipped = 0;
  int64_t skipped_in_a_row = 0;
  int64_t loss_scale_halvings = 0;
  int64_t rollbacks = 0;  // each of the first three halves the learning rate
  double seconds = 0;     // spent of a time budget
  double usual_loss = 0;  // of the last few dozen steps
};

struct StepResult {
  double loss = 0;
  double grad_norm = 0;  // before clipping
  double learning_rate = 0;
  int64_t tokens = 0;
  bool applied = false;
  Figures figures;
};

// Takes optimizer steps. A step is applied whole, or, if its loss or gradients are not finite, skipped.
class Trainer {
 public:
  // With a group, rank 0 makes the calls below, and the others follow().
  Trainer(Context& context, Model& model, DType dtype, const TrainSettings& settings, StepOrder& order, PassPlan plan,
          Group* group = nullptr);

  // Goes through all that a step of such micro-batches launches, without running it.
  void dry_run(std::span<const int64_t> micro_batch_tokens, bool evaluates = false);
  // If it throws, such as Interrupted or CaptureError, the state and weights are as they were.
  StepResult step();
  Measured evaluate(const Step& records);
  // Whether the weights as they are now give a finite loss. A step only shows that of the weights before its update.
  // It takes a short forward pass on this rank alone, changes nothing, and is not broken off by a signal.
  bool weights_are_sound();
  // Call once the weights that the run starts from are loaded, and before any checkpoint's are.
  void take_starting_weights();
  // Call once a checkpoint's masters and moments are loaded.
  void take_checkpoint(const TrainState& saved);
  // Until the group throws.
  [[noreturn]] void follow(const Step& evaluation_records);

  // From 0 to 1, or a little past it at the end of a time budget.
  double progress() const;

  TrainState state;
  Optimizer optimizer;

 private:
  Passes::Aids make_aids(Model& model, const PassPlan& plan, Group* group);
  void announce(bool evaluates);
  double learning_rate() const;
  void measure(const Step& records, double loss_scale, StepResult& result);

  Context& context_;
  DType dtype_;
  TrainSettings settings_;
  StepOrder& order_;
  std::optional<StartingWeights> starting_weights_;
  std::optional<RouterLosses> router_losses_;
  std::optional<Replicas> replicas_;
  bool replicas_outdated_ = false;
  Passes passes_;
  std::unique_ptr<Objective> objective_;
  WeightCheck check_;
};

}  // namespace ferrule
