#pragma once

#include "ops/table_adapter.h"

namespace ferrule::ops {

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
  Weight head;
  kernel::Distillation rule;
};

// Writes each target's log-probability, holding the logits of at most `chunk_rows` tokens at a time.
// With weights it also gives `hidden` and `head` the gradient of -sum(weights * log_probs) straight away,
// while the logits are there; Context::backward() carries it on.
void target_log_probs(Context& context, const Var& hidden, const Weight& head, const HeadTargets& targets,
                      int64_t chunk_rows, const Tensor& log_probs, const Teacher* teacher = nullptr,
                      const TableAdapter& adapter = {});

// The float32 logits of the given hidden states.
Tensor logits(Context& context, const Tensor& hidden, const Weight& head, const TableAdapter& adapter = {});

}  // namespace ferrule::ops
