#pragma once

#include "backend/cuda/matmul/products.cuh"
#include "backend/cuda/tiles.cuh"

// Decoding weights of any format, one or a pack at a time.
namespace ferrule::cuda::quantized {

// Eight codes fill whole bytes at any width, but the end of a row may hold fewer.
template <int Bits>
__device__ uint64_t read_codes(const uint8_t* codes, int bytes) {
  if constexpr (Bits == 4) return *reinterpret_cast<const uint32_t*>(codes);
  if constexpr (Bits == 8) return *reinterpret_cast<const uint64_t*>(codes);
  uint64_t word = 0;
  for (int i = 0; i < kPack; ++i) word |= i < bytes ? uint64_t{codes[i]} << 8 * i : 0;
  return word;
}

// A scale or a bias as it is stored. Reading is apart from converting, so that several loads can be under way.
__device__ inline uint32_t stored_at(const Tensor& plane, int64_t row, int group) {
  if (plane.dtype == DType::U8) return *at<uint8_t>(plane, row, group);
  return plane.dtype == DType::F32 ? *at<uint32_t>(plane, row, group) : *at<uint16_t>(plane, row, group);
}

// The scale and bias of a weight: as stored, and as numbers.
__device__ inline uint2 stored_scaling_at(const WeightMatrix& matrix, int64_t row, int col) {
  const int group = col >> (__ffs(matrix.format.group) - 1);
  return {stored_at(matrix.scales, row, group), matrix.format.has_biases() ? stored_at(matrix.biases, row, group) : 0};
}

__device__ inline float2 scaling_of(const WeightFormat& format, uint2 stored) {
  if (format.dtype == DType::U8) return {byte_scale_value(format.mode, stored.x), 0};
  if (format.dtype == DType::F32) return {__uint_as_float(stored.x), __uint_as_float(stored.y)};
  return {half_value(stored.x, format.dtype), half_value(stored.y, format.dtype)};
}

__device__ inline float2 scaling_at(const WeightMatrix& matrix, int64_t row, int col) {
  return scaling_of(matrix.format, stored_scaling_at(matrix, row, col));
}

// The codes of a whole pack.
__device__ inline uint64_t codes_at(const WeightMatrix& matrix, int64_t row, int col) {
  const int bits = matrix.format.bits;
  const uint8_t* codes = at<uint8_t>(matrix.codes, row, col / kPack * bits);
  const bool is_aligned = ((reinterpret_cast<uintptr_t>(matrix.codes.data) | matrix.codes.stride) & (bits - 1)) == 0;
  if (bits == 4 && is_aligned) return read_codes<4>(codes, bits);
  return bits == 8 && is_aligned ? read_codes<8>(codes, bits) : read_codes<0>(codes, bits);
}

// What each code stands for.
__device__ inline float* elements() {
  __shared__ float values[256];
  return values;
}

// The whole block must call this before the functions below.
__device__ inline void list_elements(const WeightFormat& format) {
  for (uint32_t code = threadIdx.x; code < 1U << format.bits; code += blockDim.x) {
    elements()[code] = element_value(format.mode, code);
  }
  __syncthreads();
}

// The product is rounded before the sum, as in decode_rows().
__device__ inline float weight_of(uint32_t code, float scale, float bias) {
  return __fmul_rn(elements()[code], scale) + bias;
}

__device__ inline Floats<kPack> weights_of(uint64_t codes, int bits, float scale, float bias) {
  Floats<kPack> values;
  for (int i = 0; i < kPack; ++i) values[i] = weight_of(codes >> i * bits & (1U << bits) - 1, scale, bias);
  return values;
}

// The usual widths get constant shifts.
template <class T>
__device__ uint4 pack_of(const WeightFormat& format, uint64_t codes, uint2 stored_scaling) {
  const auto [scale, bias] = scaling_of(format, stored_scaling);
  const auto x = format.bits == 4   ? weights_of(codes, 4, scale, bias)
                 : format.bits == 8 ? weights_of(codes, 8, scale, bias)
                                    : weights_of(codes, format.bits, scale, bias);
  return {pair_of<T>(x[0], x[1]), pair_of<T>(x[2], x[3]), pair_of<T>(x[4], x[5]), pair_of<T>(x[6], x[7])};
}

}  // namespace ferrule::cuda::quantized
