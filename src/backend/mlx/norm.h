#pragma once

#include "backend/mlx/lazy_memory.h"

// RMS norms along the last axis.
namespace ferrule::mlx {

// In x's type, which MLX also rounds to before it multiplies by the weight. The weight may be absent.
array rms_norm(LazyMemory& memory, const array& x, const Tensor& weight, float offset, float eps);

struct NormGradients {
  array dx;
  array dweight;  // computed only if it is used
};

// In float32.
NormGradients rms_norm_backward(LazyMemory& memory, const array& x, const Tensor& weight, float offset, float eps,
                                const array& dy);

}  // namespace ferrule::mlx
