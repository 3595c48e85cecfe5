#pragma once

#include "backend/cuda/context.h"

// Products of up to 8 rows with plain weights (GEMV), as in decoding.
namespace ferrule::cuda {

// Returns false and does nothing if the call does not suit the kernel.
bool multiply_few_rows(Context& context, const kernel::Matmul& call);

// If the list starts with several small products of one input, perhaps after the norm that makes it, does them in one
// launch. Returns how many calls that was, or 0.
size_t enqueue_sibling_products(Context& context, std::span<const Kernel> calls);

}  // namespace ferrule::cuda
