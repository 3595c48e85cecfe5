#pragma once

#include "core/tensor.h"

// These work on flat buffers: one row, which may be longer than 2^31.
namespace ferrule::kernel {

// total = sum(x^2), to float32's precision however long x is.
struct SumSquares {
  Tensor x;      // float32
  Tensor total;  // out, float32 [1, 1]
  bool operator==(const SumSquares&) const = default;
};

// g = gradient * gradient_scale; m = beta1 m + (1 - beta1) g; v = beta2 v + (1 - beta2) g^2;
// master -= learning_rate * (m / correction1 / (sqrt(v / correction2) + eps) + weight_decay * master).
// Then working = master, rounded, and gradient = 0.
struct AdamW {
  Tensor master;  // float32, as are the next three
  Tensor gradient;
  Tensor m;
  Tensor v;
  Tensor working;  // optional, bfloat16 or float16
  float gradient_scale = 1;
  float learning_rate = 0;
  float weight_decay = 0;
  float beta1 = 0.9F;
  float beta2 = 0.999F;
  float eps = 1e-8F;
  float correction1 = 1;
  float correction2 = 1;
  bool operator==(const AdamW&) const = default;
};

}  // namespace ferrule::kernel
