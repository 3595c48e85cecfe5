#pragma once

#include "backend/cuda/packs.cuh"

// The parts of Activate and AddRmsNorm that their own kernels share with the products that absorb them.
namespace ferrule::cuda {

// g * sigmoid(linear * g + cubic * g^3), which is SiLU, or GELU's tanh approximation, or the clamped SwiGLU's gate.
struct Gate {
  float linear = 1;
  float cubic = 0;

  static constexpr Gate of(const kernel::Activation& activation) {
    constexpr float kGelu = 1.5957691216F;  // 2 sqrt(2 / pi)
    if (activation.kind == kernel::Activation::Kind::GeGlu) return {kGelu, 0.044715F * kGelu};
    return {activation.kind == kernel::Activation::Kind::ClampedSwiGlu ? activation.alpha : 1, 0};
  }

  template <class T>
  __device__ float sigmoid(float g) const {
    return sigmoid_for<T>(g * fmaf(cubic * g, g, linear));
  }
  template <class T>
  __device__ float times(float g, float up) const {
    return up * (g * sigmoid<T>(g));
  }
};

// Whether the activation is just Gate::times().
constexpr bool is_plain_gate(const kernel::Activation& activation) {
  return activation.kind == kernel::Activation::Kind::SwiGlu || activation.kind == kernel::Activation::Kind::GeGlu;
}

// Unlike fminf() and fmaxf(), these keep a NaN.
__device__ inline float at_most(float value, float limit) { return value > limit ? limit : value; }
__device__ inline float at_least(float value, float limit) { return value < limit ? limit : value; }

// Turns the clamped SwiGLU's inputs into those of its Gate.
template <int N>
__device__ void clamp_inputs(Floats<N>& gate, Floats<N>& up, float limit) {
  for (int i = 0; i < N; ++i) {
    gate[i] = at_most(gate[i], limit);
    up[i] = at_least(at_most(up[i], limit), -limit) + 1;
  }
}

template <class T, int N>
__device__ Floats<N> activated(const kernel::Activate& call, int64_t row, int64_t col) {
  auto gate = load<T, N>(call.gate_up, row, col);
  auto out = load<T, N>(call.gate_up, row, call.gate_up.cols - call.out.cols + col);
  if (!call.activation.is_gated()) {
    for (int i = 0; i < N; ++i) out[i] = at_least(out[i], 0) * at_least(out[i], 0);
    return out;
  }
  if (!is_plain_gate(call.activation)) clamp_inputs(gate, out, call.activation.limit);
  const Gate function = Gate::of(call.activation);
  for (int i = 0; i < N; ++i) out[i] = function.times<T>(gate[i], out[i]);
  return out;
}

template <int N>
struct GateGradients {
  Floats<N> dgate;
  Floats<N> dup;
};

template <class T, int N>
__device__ GateGradients<N> gate_backward(const Gate& function, const Floats<N>& gate, const Floats<N>& up,
                                          const Floats<N>& dout) {
  GateGradients<N> result;
  for (int i = 0; i < N; ++i) {
    const float sigmoid = function.sigmoid<T>(gate[i]);
    const float value = gate[i] * sigmoid;
    // In this order a saturated sigmoid gives 0, even where the gate's square would overflow.
    const float bend = value * (1 - sigmoid);
    const float slope = fmaf(bend * (3 * function.cubic * gate[i]), gate[i], fmaf(bend, function.linear, sigmoid));
    result.dgate[i] = dout[i] * up[i] * slope;
    result.dup[i] = dout[i] * value;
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
