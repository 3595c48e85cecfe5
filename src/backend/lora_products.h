#pragma once

#include <vector>

#include "backend/kernels/matmul.h"

// The LoRA kernels spelled as matrix products, for the shapes that a device has no fused kernel for.
namespace ferrule::kernel {

inline std::vector<Matmul> as_products(const Lora& call) {
  std::vector<Matmul> products = {{.a = call.x, .b = call.weights.a, .c = call.low, .transpose_b = true}};
  for (int i = 0; i < call.weights.slice_count; ++i) {
    const LoraSlice& slice = call.weights.slices[i];
    products.push_back({.a = call.low.col_range(slice.first_rank, slice.b.cols),
                        .b = slice.b,
                        .c = call.y.col_range(slice.first_output, slice.b.rows),
                        .transpose_b = true,
                        .accumulate = true,
                        .alpha = slice.scale});
  }
  return products;
}

// `dlow` is scratch with the shape and type of call.low.
inline std::vector<Matmul> as_products(const LoraBackward& call, const Tensor& dlow) {
  std::vector<Matmul> products;
  for (int i = 0; i < call.weights.slice_count; ++i) {
    const LoraSlice& slice = call.weights.slices[i];
    const Tensor dy = call.dy.col_range(slice.first_output, slice.b.rows);
    products.push_back(
        {.a = dy, .b = slice.b, .c = dlow.col_range(slice.first_rank, slice.b.cols), .alpha = slice.scale});
    products.push_back({.a = dy,
                        .b = call.low.col_range(slice.first_rank, slice.b.cols),
                        .c = slice.db,
                        .transpose_a = true,
                        .accumulate = true,
                        .alpha = slice.scale});
  }
  products.push_back({.a = dlow, .b = call.x, .c = call.weights.da, .transpose_a = true, .accumulate = true});
  if (call.dx) products.push_back({.a = dlow, .b = call.weights.a, .c = call.dx, .accumulate = true});
  return products;
}

}  // namespace ferrule::kernel
