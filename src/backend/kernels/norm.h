#pragma once

#include "core/tensor.h"

namespace ferrule::kernel {

// sum = x + update, rounded to its type; y = (weight_offset + weight) * sum / sqrt(mean(sum^2) + eps).
// Without an update, x stands for sum, which is then absent too.
struct AddRmsNorm {
  Tensor x;
  Tensor update;
  Tensor weight;  // [1, x.cols]
  float eps = 0;
  Tensor sum;
  Tensor y;
  float weight_offset = 0;  // added in float32; 1 for a zero-centred norm
  bool operator==(const AddRmsNorm&) const = default;
};

// dx = dsum + the gradient that dy sends through the norm. It is the gradient of both x and update.
struct AddRmsNormBackward {
  Tensor sum;
  Tensor weight;
  float eps = 0;
  Tensor dy;
  Tensor dsum;     // optional
  Tensor dx;       // out
  Tensor dweight;  // optional, float32, added to
  float weight_offset = 0;
  bool operator==(const AddRmsNormBackward&) const = default;
};

// For a norm that follows its branch: out = scale * (x + the update normed as by AddRmsNorm).
struct AddNormed {
  Tensor x;
  Tensor update;
  Tensor weight;
  float eps = 0;
  float weight_offset = 0;
  Tensor scale;  // optional, float32 [1, 1]
  Tensor out;
  bool operator==(const AddNormed&) const = default;
};

// y = weight * x / sqrt(mean(x^2) + eps) * silu(gate), for each head of weight.cols columns.
struct GatedRmsNorm {
  Tensor x;
  Tensor gate;    // like x
  Tensor weight;  // [1, at most 256]
  float eps = 0;
  Tensor y;
  bool operator==(const GatedRmsNorm&) const = default;
};

// It does not read forward.y.
struct GatedRmsNormBackward {
  GatedRmsNorm forward;
  Tensor dy;
  Tensor dx;  // out, as is dgate
  Tensor dgate;
  Tensor dweight;  // optional, float32, added to
  bool operator==(const GatedRmsNormBackward&) const = default;
};

// Mamba-2's form, which gates first: y = weight * g / sqrt(mean(g^2) + eps) for g = x * silu(gate), with the mean over
// each group of columns.
struct GatedGroupNorm {
  Tensor x;
  Tensor gate;    // like x
  Tensor weight;  // [1, x.cols]
  int64_t group_size = 0;
  float eps = 0;
  Tensor y;
  bool operator==(const GatedGroupNorm&) const = default;
};

// It does not read forward.y.
struct GatedGroupNormBackward {
  GatedGroupNorm forward;
  Tensor dy;
  Tensor dx;  // out, as is dgate
  Tensor dgate;
  Tensor dweight;  // optional, float32, added to
  bool operator==(const GatedGroupNormBackward&) const = default;
};

// y = weight * (x - mean) / sqrt(variance + eps) + bias, for each row.
struct LayerNorm {
  Tensor x;
  Tensor weight;  // [1, x.cols], as is the bias
  Tensor bias;
  float eps = 0;
  Tensor y;
  bool operator==(const LayerNorm&) const = default;
};

}  // namespace ferrule::kernel
