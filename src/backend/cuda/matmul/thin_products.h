#pragma once

#include <span>

#include "core/tensor.h"

// LoRA's products are thin, so they cost as much as reading the wide activations. Three kernels cover them.
namespace ferrule::cuda {

struct Context;

// A product among `wide` [tokens, features], `thin` [tokens, rank] and a matrix of an adapter.
// All are packed, and 16-bit except for gradients.
struct ThinProduct {
  Tensor wide;
  Tensor thin;
  Tensor matrix;
  bool rank_major = false;  // the matrix is [rank, features] like a, not [features, rank] like b
  float scale = 1;
};

// What one launch does. They share a type.
using ThinProducts = std::span<const ThinProduct>;
constexpr size_t kMaxThinProducts = 8;

// thin = scale * wide * matrix, and wide += scale * thin * matrix. The products agree in rank_major.
void make_thin(Context& context, ThinProducts products);
void add_to_wide(Context& context, ThinProducts products);

// matrix += scale * wide' * thin, in float32.
void add_to_matrix(Context& context, ThinProducts products);
// The same, without waiting for the last kernel. That one must wait for its own predecessor before it releases this.
void add_to_matrix_alongside(Context& context, ThinProducts products);

}  // namespace ferrule::cuda
