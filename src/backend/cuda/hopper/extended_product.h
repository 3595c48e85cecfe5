#pragma once

#include "backend/cuda/hopper/adapted_product.h"

namespace ferrule::cuda {

// Whether enqueue_extended() takes the product, and is the quicker way.
bool extends_quicker(const Gpu& gpu, const AdaptedProduct& product);
// The product's thin values must have been made, and scaled in both directions.
// A forward product of two equal slices can also write their SwiGLU to `gated`.
void enqueue_extended(Context& context, const AdaptedProduct& product, const Tensor& gated = {});

}  // namespace ferrule::cuda
