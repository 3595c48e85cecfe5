#pragma once

#include "backend/cuda/packs.cuh"

// The arithmetic of GatedRmsNorm, which its own kernels share with the decoding step that absorbs it. A group of
// `lanes` neighbours holds a head of `width` columns, a pack in each. The whole warp must call these.
namespace ferrule::cuda {

__device__ inline float inverse_rms(const Floats<kPack>& x, int lanes, int width, float eps) {
  float squares = 0;
  for (int i = 0; i < kPack; ++i) squares = fmaf(x[i], x[i], squares);
  return rsqrtf(reduce_lanes(squares, lanes) / static_cast<float>(width) + eps);
}

template <class T>
__device__ Floats<kPack> gated_norm(const Floats<kPack>& x, const Floats<kPack>& gate, const Floats<kPack>& weight,
                                    int lanes, int width, float eps) {
  const float factor = inverse_rms(x, lanes, width, eps);
  Floats<kPack> y;
  for (int i = 0; i < kPack; ++i) y[i] = weight[i] * (x[i] * factor) * (gate[i] * sigmoid_for<T>(gate[i]));
  return y;
}

}  // namespace ferrule::cuda
