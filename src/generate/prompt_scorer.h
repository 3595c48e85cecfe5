#pragma once

#include <cstdint>
#include <vector>

#include "generate/request.h"
#include "nn/model.h"

namespace ferrule {

// Computes the log-probabilities of a step's prompt tokens. It holds the logits of only a few rows at a time.
class PromptScorer {
 public:
  struct Target {
    int32_t row = 0;    // of the step's hidden states
    int32_t token = 0;  // that follows it
    int32_t top_count = 0;
  };

  PromptScorer(Context& context, const Model& model, int64_t chunk_rows)
      : context_(context), model_(model), chunk_rows_(chunk_rows) {}

  void launch(const Tensor& hidden, std::vector<Target> targets);
  // Waits for the scores of the last launch.
  std::vector<PromptScore> collect();

 private:
  Context& context_;
  const Model& model_;
  int64_t chunk_rows_;
  std::vector<Target> targets_;
  Tensor log_probs_;
  Tensor top_tokens_;
  Tensor top_log_probs_;
};

}  // namespace ferrule
