#pragma once

#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/recurrent/delta.h"
#include "backend/cuda/recurrent/sequences.cuh"

// What all kernels of Gated DeltaNet share. In their comments, U is what a token writes to the state along its key:
// U = beta * (v - S' k), with S after the token's decay.
namespace ferrule::cuda {

// How a value head turns its input `a` into the logarithm of its decay.
struct DecayRule {
  float rate;
  float bias;

  __device__ DecayRule(const kernel::GatedDelta& call, int head)
      : rate(-expf(*at<float>(call.a_log, 0, head))), bias(*at<float>(call.dt_bias, 0, head)) {}

  __device__ float log_decay(float a) const { return rate * (fmaxf(a + bias, 0) + log1pf(expf(-fabsf(a + bias)))); }
  // The derivative of log_decay().
  __device__ float slope(float a) const { return rate * sigmoid_for<float>(a + bias); }
};

__device__ inline float inverse_norm(float squares) { return rsqrtf(squares + kernel::kDeltaNormEps); }

// Hands out consecutive parts of scratch memory. Without memory it only counts.
class ScratchParts {
 public:
  explicit ScratchParts(std::byte* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    const size_t offset = bytes_;
    bytes_ += round_up<size_t>(count * sizeof(T), 256);
    return memory_ != nullptr ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }

  Tensor take_matrix(int64_t rows, int64_t cols, DType dtype = DType::F32) {
    return {take<std::byte>(rows * cols * static_cast<int64_t>(size_of(dtype))), dtype, rows, cols, cols};
  }

  size_t bytes() const { return bytes_; }

 private:
  std::byte* memory_;
  size_t bytes_ = 0;
};

// Each chunk's share of the gradients of a_log and dt_bias: [chunks, value heads].
struct DecayGradientParts {
  Tensor da_log;
  Tensor ddt_bias;

  DecayGradientParts(ScratchParts& scratch, int64_t chunks, int64_t heads)
      : da_log(scratch.take_matrix(chunks, heads)), ddt_bias(scratch.take_matrix(chunks, heads)) {}

  // Sums the terms of a warp's lanes.
  __device__ void put(int chunk, int head, float da_log_term, float ddt_bias_term) const {
    const float2 sums = {reduce_lanes(da_log_term), reduce_lanes(ddt_bias_term)};
    if (threadIdx.x % kWarp != 0) return;
    *at<float>(da_log, chunk, head) = sums.x;
    *at<float>(ddt_bias, chunk, head) = sums.y;
  }

  void add_to(Context& context, const kernel::GatedDeltaBackward& call) const {
    if (!call.da_log) return;
    add_parts(context, da_log, call.da_log);
    add_parts(context, ddt_bias, call.ddt_bias);
  }
};

}  // namespace ferrule::cuda
