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
  bool operator==(const TokenLogProbs&) const = default;
};

// Each row's largest logit, the first of equals, and its log-probability. A NaN or +infinity in
// the row makes that NaN; the token is in range regardless.
struct BestTokens {
  Tensor logits;     // float32
  Tensor tokens;     // out, int32 [1, logits.rows]
  Tensor log_probs;  // out, float32 [1, logits.rows]
  bool operator==(const BestTokens&) const = default;
};

}  // namespace ferrule::kernel
