#pragma once

#include "ops/table_adapter.h"

namespace ferrule::ops {

// What turns hidden states into logits.
struct OutputHead {
  Weight weight;
  TableAdapter adapter;
  float soft_cap = 0;  // if not 0, a logit x becomes soft_cap * tanh(x / soft_cap)
};

// The tokens to score: hidden state rows[i] predicts ids[i]. A row appears once; -1 in both marks padding.
struct HeadTargets {
  Tensor rows;  // int32 [1, targets], as are the ids
  Tensor ids;
  Tensor weights;         // float32 [1, targets], for gradients
  float temperature = 1;  // divides the logits
};

// With a teacher, a target's score takes the place of its log-probability; see kernel::DistilledScores.
struct Teacher {
  Tensor hidden;  // a row for each target
  OutputHead head;
  kernel::Distillation rule;
};

// Writes each target's log-probability, holding the logits of at most `chunk_rows` tokens at a time.
// With weights it also gives `hidden` and the head the gradient of -sum(weights * log_probs) straight away,
// while the logits are there; Context::backward() carries it on.
void target_log_probs(Context& context, const Var& hidden, const OutputHead& output, const HeadTargets& targets,
                      int64_t chunk_rows, const Tensor& log_probs, const Teacher* teacher = nullptr);

// The float32 logits of the given hidden states.
Tensor logits(Context& context, const Tensor& hidden, const OutputHead& output);

}  // namespace ferrule::ops
