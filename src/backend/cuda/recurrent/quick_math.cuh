#pragma once

#include "backend/cuda/packs.cuh"

// Arithmetic for kernels that are short of instructions. Results below float32's normal range become 0.
namespace ferrule::cuda {

constexpr float kLog2E = 1.44269504F;

__device__ inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Like sigmoid_for().
template <class T>
__device__ float quick_sigmoid_for(float x) {
  if constexpr (sizeof(T) == 2) {
    float result = 1 + quick_exp2(x * -kLog2E);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
    return result;
  } else {
    return sigmoid_for<T>(x);
  }
}

// The first or second of two 16-bit numbers.
template <class T>
__device__ float half_of(uint32_t pair, int half) {
  if constexpr (std::is_same_v<T, Bf16>) {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000);
  } else {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(pair >> half * 16)));
  }
}

// N elements as they lie in memory. Unlike a Pack, pairs of 16-bit elements stay in one register until they are used.
template <class T, int N>
struct Words {
  static constexpr bool kPaired = sizeof(T) == 2 && N % 2 == 0;
  using Storage = std::conditional_t<kPaired, Pack<uint32_t, (N + 1) / 2>, Pack<T, N>>;
  Storage storage;

  __device__ static Words read(const T* source, bool present = true) {
    Words words{};
    if (present) words.storage = *reinterpret_cast<const Storage*>(source);
    return words;
  }

  __device__ Floats<N> floats() const {
    Floats<N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (kPaired) {
        result[i] = half_of<T>(storage[i / 2], i % 2);
      } else {
        result[i] = static_cast<float>(storage[i]);
      }
    }
    return result;
  }
};

}  // namespace ferrule::cuda
