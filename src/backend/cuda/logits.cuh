#pragma once

#include <cfloat>

#include "backend/cuda/packs.cuh"

// What the kernels that read rows of logits share.
namespace ferrule::cuda {

constexpr int kMaxLogitThreads = 1024;

// A block for each row.
inline Grid logits_grid(const Tensor& logits, int width) {
  const int64_t threads = std::min<int64_t>(round_up<int64_t>(logits.cols / width, kWarp), kMaxLogitThreads);
  return {blocks(logits.rows), static_cast<int>(threads)};
}

// cap * tanh(x / cap), or NaN where x is not finite, so that an overflow stays visible.
__device__ inline float soft_capped(float x, float cap) { return isfinite(x) ? cap * tanhf(x / cap) : NAN; }

// The derivative, from the result.
__device__ inline float soft_cap_slope(float capped, float cap) {
  const float tanh = capped / cap;
  return (1 - tanh) * (1 + tanh);
}

// A cap of 0 is none.
template <int N>
__device__ Floats<N> soft_capped(Floats<N> logits, float cap) {
  if (cap == 0) return logits;
  for (int i = 0; i < N; ++i) logits[i] = soft_capped(logits[i], cap);
  return logits;
}

// A softmax's divisor, as exp(largest) * sum. NaN and +infinity both make the sum NaN.
template <class T>
struct Divisor {
  float largest = -FLT_MAX;
  float sum = 0;

  template <int N>
  __device__ void add(const Floats<N>& logits) {
    float next = largest;
    for (int i = 0; i < N; ++i) next = fmaxf(next, logits[i]);
    sum *= exp_for<T>(largest - next);
    for (int i = 0; i < N; ++i) sum += exp_for<T>(logits[i] - next);
    largest = next;
  }

  __device__ Divisor of_block() const {
    const float overall = reduce_block(largest, Larger{});
    return {overall, reduce_block(sum * expf(largest - overall))};
  }

  __device__ float log_share(float logit) const { return logit - largest - logf(sum); }
};

}  // namespace ferrule::cuda
