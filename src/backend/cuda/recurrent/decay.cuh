#pragma once

#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/recurrent/sequences.cuh"

// What all kernels of Gated DeltaNet and of Mamba-2 share. Both let a head's state decay by the same rule.
namespace ferrule::cuda {

// How a head turns its input `a` into a time step, and into the logarithm of its decay.
struct DecayRule {
  float rate;
  float bias;

  template <class Call>
  __device__ DecayRule(const Call& call, int head)
      : rate(-expf(*at<float>(call.a_log, 0, head))), bias(*at<float>(call.dt_bias, 0, head)) {}

  __device__ float step(float a) const { return fmaxf(a + bias, 0) + log1pf(expf(-fabsf(a + bias))); }
  __device__ float log_decay(float a) const { return rate * step(a); }
  // Their derivatives.
  __device__ float step_slope(float a) const { return sigmoid_for<float>(a + bias); }
  __device__ float slope(float a) const { return rate * step_slope(a); }
};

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

// Each chunk's share of the gradient of a vector with an element for each head.
struct HeadGradientParts {
  Tensor parts;  // [chunks, heads]

  HeadGradientParts(ScratchParts& scratch, int64_t chunks, int64_t heads) : parts(scratch.take_matrix(chunks, heads)) {}

  // Sums the terms of a warp's lanes.
  __device__ void put(int chunk, int head, float term) const {
    const float sum = reduce_lanes(term);
    if (threadIdx.x % kWarp == 0) *at<float>(parts, chunk, head) = sum;
  }

  void add_to(Context& context, const Tensor& total) const {
    if (total) add_parts(context, parts, total);
  }
};

struct DecayGradientParts {
  HeadGradientParts da_log;
  HeadGradientParts ddt_bias;

  DecayGradientParts(ScratchParts& scratch, int64_t chunks, int64_t heads)
      : da_log(scratch, chunks, heads), ddt_bias(scratch, chunks, heads) {}

  __device__ void put(int chunk, int head, float da_log_term, float ddt_bias_term) const {
    da_log.put(chunk, head, da_log_term);
    ddt_bias.put(chunk, head, ddt_bias_term);
  }

  template <class Backward>
  void add_to(Context& context, const Backward& call) const {
    da_log.add_to(context, call.da_log);
    ddt_bias.add_to(context, call.ddt_bias);
  }
};

}  // namespace ferrule::cuda
