#pragma once

#include <array>

#include "core/weight_matrix.h"

namespace ferrule::kernel {

// c = alpha * op(a) op(b) + bias, added to c if `accumulate`.
// a and b share a type; c has that type or float32. At most one side is transposed.
struct Matmul {
  Tensor a;
  Tensor b;
  Tensor c;
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;
  float alpha = 1;
  Tensor bias;  // optional, [1, c.cols], of a's type

  // If present it stands in for b, and a is not transposed. Its planes are contiguous, but may start at any row of a
  // larger matrix. The product is that of its decoded values, which may be rounded to a's type.
  WeightMatrix quantized_b;
  // With a quantized b: a may be rounded to 8 bits in groups along its rows. Never set for float32.
  bool may_quantize_a = false;
  bool operator==(const Matmul&) const = default;
};

// The adapter of one of the projections that a joined product holds.
struct LoraSlice {
  int64_t first_output = 0;  // its columns of y start here, and number b.rows
  int64_t first_rank = 0;    // its rows of a, and columns of low, start here, and number b.cols
  float scale = 1;
  Tensor b;   // [outputs, rank], contiguous
  Tensor db;  // float32 like b; backward only
  bool operator==(const LoraSlice&) const = default;
};

// Slices are in order and do not overlap. Their ranks tile a's rows; their outputs may leave gaps in y.
struct LoraWeights {
  static constexpr int kMaxSlices = 3;

  Tensor a;   // [sum of ranks, inputs], contiguous
  Tensor da;  // float32 like a; backward only
  std::array<LoraSlice, kMaxSlices> slices{};
  int slice_count = 0;
  bool operator==(const LoraWeights&) const = default;
};

// low = x a'; for each slice, y += scale * low b'.
struct Lora {
  LoraWeights weights;
  Tensor x;    // [tokens, inputs]
  Tensor low;  // out, [tokens, sum of ranks], of x's type
  Tensor y;    // [tokens, outputs], added to
  bool operator==(const Lora&) const = default;
};

// For each slice, dlow = scale * dy b and db += scale * dy' low. Then da += dlow' x and dx += dlow a.
struct LoraBackward {
  LoraWeights weights;
  Tensor x;
  Tensor low;
  Tensor dy;
  Tensor dx;  // optional, added to
  bool operator==(const LoraBackward&) const = default;
};

}  // namespace ferrule::kernel
