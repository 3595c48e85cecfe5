#pragma once

#include "backend/cuda/hopper/adapted_product.h"

namespace ferrule::cuda {

// Whether enqueue_extended() takes the product, and is the quicker way.
bool extends_quicker(const Gpu& gpu, const AdaptedProduct& product);
// The product's thin values must have been made, and scaled in both directions.
// A forward product of two equal slices can also do the `activate` that follows it, if can_activate().
void enqueue_extended(Context& context, const AdaptedProduct& product, const kernel::Activate& activate = {});
bool can_activate(const kernel::Activation& activation);

}  // namespace ferrule::cuda
