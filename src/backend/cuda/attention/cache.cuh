#pragma once

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/tiles.cuh"

// The quantized KV cache. The heads of a row are numbered through the keys and on through the values.
namespace ferrule::cuda {

__host__ __device__ inline bool is_quantized(const Tensor& cache) { return cache.dtype == DType::U8; }

__device__ inline int8_t* codes_at(const kernel::PagedAttention& call, int64_t row, int head) {
  return at<int8_t>(call.cache, row, head * call.in.head_dim);
}

// It is aligned only if the cache is.
__device__ inline std::byte* scale_at(const kernel::PagedAttention& call, int64_t row, int head) {
  return at<std::byte>(call.cache, row, round_up<int64_t>(2 * call.in.k.cols, sizeof(float)) + head * sizeof(float));
}

// A warp quantizes one head. It calls put_code(col, code) for each element, and put_scale(scale) in one lane.
template <class T, class PutCode, class PutScale>
__device__ void quantize_head(const T* values, int dim, PutCode put_code, PutScale put_scale) {
  constexpr int kLargestCode = 127;
  // Magnitudes are compared by their bits, so that a NaN reaches the scale.
  uint32_t largest = 0;
  for (int col = lane_index(); col < dim; col += kWarp) {
    largest = max(largest, __float_as_uint(static_cast<float>(values[col])) & 0x7FFFFFFF);
  }
  const float scale = __uint_as_float(__reduce_max_sync(kAllLanes, largest)) / kLargestCode;
  for (int col = lane_index(); col < dim; col += kWarp) {
    const int code = scale > 0 ? __float2int_rn(static_cast<float>(values[col]) / scale) : 0;
    put_code(col, static_cast<int8_t>(max(-kLargestCode, min(code, kLargestCode))));
  }
  if (lane_index() == 0) put_scale(scale);
}

// The values of a pack of codes. Converting integers is slow, so each code becomes a byte of a float, which is then
// the code plus kOffset. The scale is cut to 15 bits, which rounding to T hides, so that its product with that is
// exact.
template <class T>
__device__ uint4 decoded_pack(uint2 codes, float scale) {
  constexpr float kOffset = 0x1p15F + 128;
  scale = __uint_as_float(__float_as_uint(scale) & ~0x1FFU);
  const auto pair = [&](uint32_t word, uint32_t first) {
    const auto value = [&](uint32_t index) {
      return fmaf(__uint_as_float(__byte_perm(word ^ 0x80808080, 0x47000000, 0x7404 + 16 * index)), scale,
                  -kOffset * scale);
    };
    return pair_of<T>(value(first), value(first + 1));
  };
  return {pair(codes.x, 0), pair(codes.x, 2), pair(codes.y, 0), pair(codes.y, 2)};
}

}  // namespace ferrule::cuda
