#pragma once

#include "backend/cuda/packs.cuh"

// What the kernels of matrix products share.
namespace ferrule::cuda {

__device__ inline float half_value(uint32_t bits, DType dtype) {
  return dtype == DType::BF16 ? __uint_as_float(bits << 16) : __half2float(__ushort_as_half(bits));
}

// Adds the bias and the old value as the call asks, and stores.
template <class T>
__device__ void finish_product(const kernel::Matmul& call, int64_t row, int64_t col, float value) {
  if (call.bias.data != nullptr) value += static_cast<float>(*at<T>(call.bias, 0, col));
  const auto put = [&]<class Out>(Out* target) {
    *target = static_cast<Out>(call.accumulate ? value + static_cast<float>(*target) : value);
  };
  call.c.dtype == DType::F32 ? put(at<float>(call.c, row, col)) : put(at<T>(call.c, row, col));
}

}  // namespace ferrule::cuda
