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

// Each head of qk = [query heads | key heads] is RMS-normed, if there are weights. Then its first r = rotation.cols
// elements are rotated, in pairs (i, i + r / 2).
struct NormRope {
  Tensor qk;
  Tensor rotation;
  int64_t query_heads = 0;
  Tensor q_weight;  // [1, head_dim]; both or neither, but k_weight is absent if there are no key heads
  Tensor k_weight;
  float eps = 0;
  Tensor out;               // may be qk
  int64_t unrotated = 0;    // the further elements of a head, for partial RoPE
  float weight_offset = 0;  // as in AddRmsNorm
  // Optional: each head of v is RMS-normed without a weight, and not rotated. v may be the key heads of qk, and then
  // `out` is not qk. Otherwise v_out may be v.
  Tensor v;
  Tensor v_out;
  bool operator==(const NormRope&) const = default;

  constexpr int64_t head_dim() const { return rotation.cols + unrotated; }
};

// Turns dqk, in place, from the gradient of forward.out into that of forward.qk.
// forward.qk is read only if there are weights, and forward.out never.
struct NormRopeBackward {
  NormRope forward;
  Tensor dqk;
  Tensor dq_weight;  // optional, one for each of the weights; float32, added to
  Tensor dk_weight;
  Tensor dv;  // with forward.v: likewise turned from the gradient of v_out into that of v. It does not overlap dqk.
  bool operator==(const NormRopeBackward&) const = default;
};

// Rotates, in place, the first r = rotation.cols elements of each head of x: pairs (i, i + r / 2), or (2i, 2i + 1) if
// `interleaved`. Head h starts at column h * step. The inverse is the transposed map, and so the backward step.
struct RotateHeads {
  Tensor x;
  int64_t heads = 0;
  int64_t step = 0;
  Tensor rotation;
  bool interleaved = false;
  bool inverse = false;
  bool operator==(const RotateHeads&) const = default;
};

}  // namespace ferrule::kernel
