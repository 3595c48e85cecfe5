#pragma once

#include "backend/cuda/recurrent/quick_math.cuh"

// The arithmetic of CausalConv, which its own kernels share with the decoding step that absorbs it.
namespace ferrule::cuda {

// The tuned kernels are compiled for this many taps, and also run filters with fewer. They need aligned weights.
constexpr int kUsualTaps = 4;

// One channel's weights, oldest tap first. A filter with fewer than `Taps` has zeros in front.
template <int Taps>
struct Filter {
  float weights[Taps];

  template <class T>
  __device__ static Filter read(const Tensor& weight, int taps, int channel) {
    Filter filter;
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
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Taps; ++i) sum = fmaf(weights[i], window[i], sum);
    return sum;
  }
};

template <class T>
__device__ float silu_for(float x) {
  return x * quick_sigmoid_for<T>(x);
}

}  // namespace ferrule::cuda
