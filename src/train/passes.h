#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "train/replicas.h"
#include "train/router_losses.h"
#include "train/starting_weights.h"
#include "train/steps.h"

namespace ferrule {

// The planner's choices. They change speed and memory, and the result only by rounding.
struct PassPlan {
  int64_t micro_tokens = 0;
  int64_t head_rows = 0;
  bool recompute = false;
  int64_t longest = 0;  // if not 0, no sequence of the job has more tokens
  int64_t samples = 1;  // that are generated at once

  bool operator==(const PassPlan&) const = default;
};

struct TrainingStep {
  uint64_t key = 0;     // of its random draws
  double progress = 1;  // see PassOptions
  double loss_scale = 1;
};

// A score for each trained token: its log-probability, or what a teacher makes of it.
struct Scores {
  std::vector<float> values;
  std::vector<size_t> starts;  // of each sequence's, and their end
  std::array<double, RouterLossSettings::kCount> router_losses{};

  // Of the sequences from `first` up to `end`.
  int64_t count(size_t first, size_t end) const { return static_cast<int64_t>(starts[end] - starts[first]); }
  double sum(size_t first, size_t end) const;
};

// Takes sequences through a model in micro-batches. All objectives are made of this.
class Passes {
 public:
  // For a micro-batch's sequences, writes minus the loss's derivative by each score. Both lists are the whole step's.
  using Weigh = std::function<void(size_t first, size_t end, const Scores& scores, std::span<float> weights)>;

  struct Request {
    const TrainingStep* step = nullptr;  // unless it evaluates
    float temperature = 1;
    bool of_starting_weights = false;
    Weigh weigh;                 // if set, gradients are added to the trained parameters'
    bool weighs_scores = false;  // it reads them, which costs a second product with the head
    bool dropout = true;
  };

  // All are optional, and must outlive it.
  struct Aids {
    StartingWeights* starting_weights = nullptr;
    const RouterLosses* router_losses = nullptr;
    const Model* teacher = nullptr;
    kernel::Distillation distillation;
    Replicas* replicas = nullptr;
  };

  Passes(Context& context, const Model& model, DType dtype, PassPlan plan, const Aids& aids);

  // Throws Interrupted between micro-batches. With replicas it does not: each takes its share of the sequences, and
  // all get all scores and the sum of the gradients.
  Scores run(std::span<const Sequence* const> sequences, const Request& request);
  // Goes through a micro-batch of that size without running it: to count its memory, or capture its graphs.
  void dry_run(int64_t tokens, bool gradients);

 private:
  struct MicroBatch;
  struct Uploaded;

  MicroBatch pack(std::span<const Sequence* const> sequences, uint64_t key,
                  std::span<const int64_t> first_tokens) const;
  Uploaded begin(const MicroBatch& batch, const Request& request, bool gradients);
  void run_aids(const MicroBatch& batch, const Request& request);
  void launch(MicroBatch& batch, const Request& request, const std::function<void()>& reweigh, bool last = false);

  Context& context_;
  const Model& model_;
  PassPlan plan_;
  Aids aids_;
  Tensor teacher_states_;
};

}  // namespace ferrule
