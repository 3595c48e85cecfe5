#pragma once

#include "core/tensor.h"

namespace ferrule::kernel {

// rotation[t] = magnitude * [cos(angles) | sin(angles)], where angles = float32(positions[t] * frequencies).
struct RopeTable {
  Tensor positions;    // int32 [1, tokens]
  Tensor frequencies;  // float32 [1, head_dim / 2]
  float magnitude = 1;
  Tensor rotation;  // out, float32 [tokens, head_dim]
  bool operator==(const RopeTable&) const = default;
};

// Each head of qk = [query heads | key heads] is RMS-normed, if there are weights, and then its
// pairs (i, i + head_dim / 2) are rotated. head_dim is rotation.cols.
struct NormRope {
  Tensor qk;
  Tensor rotation;
  int64_t query_heads = 0;
  Tensor q_weight;  // both or neither; [1, head_dim]
  Tensor k_weight;
  float eps = 0;
  Tensor out;  // may be qk
  bool operator==(const NormRope&) const = default;
};

// Turns dqk, in place, from the gradient of forward.out into that of forward.qk.
// forward.qk is read only if there are weights, and forward.out never.
struct NormRopeBackward {
  NormRope forward;
  Tensor dqk;
  Tensor dq_weight;  // both or neither; float32, added to
  Tensor dk_weight;
  bool operator==(const NormRopeBackward&) const = default;
};

}  // namespace ferrule::kernel
