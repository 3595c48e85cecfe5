#pragma once

#include "backend/cuda/packs.cuh"

// The parts of Activate and AddRmsNorm that their own kernels share with the products that absorb them.
namespace ferrule::cuda {

template <class T>
__device__ float swiglu(float gate, float up) {
  return up * (gate * sigmoid_for<T>(gate));
}

template <class T, int N>
__device__ Floats<N> swiglu(const kernel::Activate& call, int64_t row, int64_t col) {
  const auto gate = load<T, N>(call.gate_up, row, col);
  auto out = load<T, N>(call.gate_up, row, call.out.cols + col);
  for (int i = 0; i < N; ++i) out[i] = swiglu<T>(gate[i], out[i]);
  return out;
}

template <int N>
struct SwiGluGradients {
  Floats<N> dgate;
  Floats<N> dup;
};

template <class T, int N>
__device__ SwiGluGradients<N> swiglu_backward(const Floats<N>& gate, const Floats<N>& up, const Floats<N>& dout) {
  SwiGluGradients<N> result;
  for (int i = 0; i < N; ++i) {
    const float sigmoid = sigmoid_for<T>(gate[i]);
    result.dgate[i] = dout[i] * up[i] * sigmoid * (1 + gate[i] * (1 - sigmoid));
    result.dup[i] = dout[i] * gate[i] * sigmoid;
  }
  return result;
}

// Norms one row with the whole block, and calls emit(col, sum, y) for each pack.
template <class T, int N, class Emit>
__device__ void add_rms_norm(const kernel::AddRmsNorm& call, int64_t row, Emit emit) {
  const auto sum_at = [&](int64_t col) {
    auto sum = read_pack<N>(at<T>(call.x, row, col));
    if (call.update.data != nullptr) {
      const auto update = load<T, N>(call.update, row, col);
      for (int i = 0; i < N; ++i) sum[i] = static_cast<T>(static_cast<float>(sum[i]) + update[i]);
    }
    return sum;
  };
  // A thread's first pack, usually its only one, stays in registers.
  const int first = threadIdx.x * N;
  const int step = blockDim.x * N;
  const int cols = static_cast<int>(call.x.cols);
  Pack<T, N> sum{};
  Pack<T, N> weight{};
  if (first < cols) {
    weight = read_pack<N>(at<T>(call.weight, 0, first));
    sum = sum_at(first);
  }
  float squares = 0;
#pragma unroll 1
  for (int col = first; col < cols; col += step) {
    const auto part = widened(col == first ? sum : sum_at(col));
    for (int i = 0; i < N; ++i) squares += part[i] * part[i];
  }
  const float factor = rsqrtf(reduce_block(squares) / static_cast<float>(cols) + call.eps);
#pragma unroll 1
  for (int col = first; col < cols; col += step) {
    if (col != first) {
      weight = read_pack<N>(at<T>(call.weight, 0, col));
      sum = sum_at(col);
    }
    auto y = widened(weight);
    for (int i = 0; i < N; ++i) y[i] = (call.weight_offset + y[i]) * (static_cast<float>(sum[i]) * factor);
    emit(col, widened(sum), y);
  }
}

}  // namespace ferrule::cuda
