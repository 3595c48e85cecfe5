#pragma once

#include "backend/cuda/recurrent/quick_math.cuh"
#include "backend/cuda/recurrent/sequences.cuh"

// The arithmetic of CausalConv, which its own kernels share with the decoding step that absorbs it.
namespace ferrule::cuda {

// The tuned kernels are compiled for this many taps, and also run filters with fewer. They need aligned weights.
constexpr int kUsualTaps = 4;

// One channel's weights, oldest tap first. A filter with fewer than `Taps` has zeros in front.
template <int Taps>
struct Filter {
  float weights[Taps];
  float bias;

  template <class T>
  __device__ static Filter read(const kernel::CausalConv& call, int taps, int channel) {
    const Tensor& weight = call.weight;
    Filter filter;
    filter.bias = call.bias.data != nullptr ? load<T, 1>(call.bias, 0, channel)[0] : 0;
    if (Taps == kUsualTaps && taps == Taps) {
      const auto all = Words<T, Taps>::read(at<T>(weight, 0, channel * Taps)).floats();
      for (int i = 0; i < Taps; ++i) filter.weights[i] = all[i];
      return filter;
    }
#pragma unroll
    for (int i = 0; i < Taps; ++i) {
      const int tap = i - (Taps - taps);
      filter.weights[i] = tap >= 0 ? load<T, 1>(weight, 0, channel * taps + tap)[0] : 0;
    }
    return filter;
  }

  __device__ float apply(const float (&window)[Taps]) const {
    float sum = bias;
#pragma unroll
    for (int i = 0; i < Taps; ++i) sum = fmaf(weights[i], window[i], sum);
    return sum;
  }
};

// What the activation multiplies a sum by.
template <class T>
__device__ float activation_factor(const kernel::CausalConv& call, float sum) {
  const float sigmoid = quick_sigmoid_for<T>(sum);
  return call.silu ? sigmoid : 1;
}

// One token's convolution of a thread's N channels.
template <class T, int N>
struct ConvStep {
  Filter<kUsualTaps> filters[N];
  float windows[N][kUsualTaps] = {};

  __device__ void read(const kernel::CausalConv& call, int taps, int sequence, int channel, bool has_past) {
    const float* state = source_state(call.sequences, sequence) + channel;
#pragma unroll
    for (int c = 0; c < N; ++c) filters[c] = Filter<kUsualTaps>::read<T>(call, taps, channel + c);
#pragma unroll
    for (int i = 0; i < kUsualTaps - 1; ++i) {
      const int row = i - (kUsualTaps - taps);
      const Floats<N> past = has_past && row >= 0 ? read_pack<N>(state + row * call.x.cols) : Floats<N>{};
      for (int c = 0; c < N; ++c) windows[c][i] = past[c];
    }
  }

  __device__ Pack<T, N> apply(const kernel::CausalConv& call, const Floats<N>& x) {
    Pack<T, N> y;
#pragma unroll
    for (int c = 0; c < N; ++c) {
      windows[c][kUsualTaps - 1] = x[c];
      const float sum = filters[c].apply(windows[c]);
      y[c] = static_cast<T>(sum * activation_factor<T>(call, sum));
    }
    return y;
  }

  __device__ void write(const kernel::CausalConv& call, int taps, float* state) const {
#pragma unroll
    for (int i = 1; i < kUsualTaps; ++i) {
      Floats<N> past;
      for (int c = 0; c < N; ++c) past[c] = windows[c][i];
      if (const int row = i - 1 - (kUsualTaps - taps); row >= 0) store(state + row * call.x.cols, past);
    }
  }
};

}  // namespace ferrule::cuda
