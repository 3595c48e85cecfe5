#pragma once

#include "core/tensor.h"

namespace ferrule::kernel {

// log_probs[i] = log softmax(logits[i])[targets[i]], or 0 where the target is -1.
// With weights, logits becomes the gradient of -sum(weights * log_probs): weights[i] * (softmax - one-hot),
// and zeros where the target is -1. A NaN or +infinity among a row's logits makes its results NaN.
struct TokenLogProbs {
  Tensor logits;
  Tensor targets;    // int32 [1, logits.rows]
  Tensor weights;    // optional, float32 [1, logits.rows]
  Tensor log_probs;  // out, float32 [1, logits.rows]
  // If not 0, each logit x stands for soft_cap * tanh(x / soft_cap), and the gradient is that of x. Logits are then
  // finite, or else the row's results are NaN.
  float soft_cap = 0;
  bool operator==(const TokenLogProbs&) const = default;
};

// Of a student's distribution s from its teacher's t.
enum class Divergence : uint8_t {
  KullbackLeibler,  // sum of t log(t / s)
  CrossEntropy,     // -sum of t log s
  JensenShannon,    // the mean of the first kind from (s + t) / 2, for t and for s
};

struct Distillation {
  Divergence divergence = Divergence::KullbackLeibler;
  float temperature = 1;  // divides both models' logits for the divergence
  float share = 1;
  bool operator==(const Distillation&) const = default;
};

// As TokenLogProbs, for the score (1 - share) * log-probability - share * temperature^2 * divergence.
// Logits are finite, or else the row's results mean nothing, but its score is not finite.
struct DistilledScores {
  TokenLogProbs student;
  Tensor teacher_logits;
  Distillation rule;
  float teacher_soft_cap = 0;
  bool operator==(const DistilledScores&) const = default;
};

}  // namespace ferrule::kernel
