#pragma once

#include "backend/cuda/context.h"

namespace ferrule::cuda {

// A frozen weight's product together with its adapter's, in one kernel for Hopper.
//   With base.transpose_b, forward:  thin = x a';          y = x w' + bias + scale * thin b'.
//   Without, backward:               thin = scale * dy b;  dx = dy w + thin a.
struct AdaptedProduct {
  kernel::Matmul base;
  kernel::LoraWeights weights;
  Tensor thin;  // out: low, or dlow
};

inline std::span<const kernel::LoraSlice> slices_of(const kernel::LoraWeights& weights) {
  return std::span(weights.slices).first(weights.slice_count);
}

// What this kernel and that of extended_product.h both ask for.
bool suits_hopper(const Gpu& gpu, const AdaptedProduct& product);
bool is_supported(const Gpu& gpu, const AdaptedProduct& product);
// How many have no tile in the last round.
int idle_multiprocessors(const Gpu& gpu, const AdaptedProduct& product);
// The next kernel can start only once all work before this one is done.
void enqueue(Context& context, const AdaptedProduct& product);

}  // namespace ferrule::cuda
