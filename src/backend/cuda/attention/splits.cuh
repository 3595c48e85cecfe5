#pragma once

#include "backend/cuda/attention/flash.cuh"

// Where there are too few queries to fill the GPU, blocks share their keys. Each split leaves a partial result.
namespace ferrule::cuda {

constexpr int64_t kMaxSplits = 48;
// So many are worth their merging only where one or two key heads would leave most of the GPU idle for a long context.
constexpr int64_t kMaxLongSplits = 128;

// For each head of each token, and each split: the output over its keys, then log2 of their divisor.
struct Partials {
  float* data = nullptr;
  int dim = 0;
  int splits = 1;

  struct Merged {
    float out;
    float log2_sum_exp;
  };

  __host__ __device__ static constexpr int floats_each(int dim) { return dim + 2; }  // even, for 8-byte stores
  __device__ float* of(int head, int split) const { return data + (head * splits + split) * floats_each(dim); }

  // Writes one of the lane's two rows of a finished softmax, whose values start at column `first_value`.
  template <int Dim>
  __device__ void put(int head, int split, const Softmax<Dim>& state, int half, int first_value = 0) const {
    float* partial = of(head, split);
    if (lane_index() % 4 == 0 && first_value == 0) partial[dim] = state.log2_sum_exp(half);
#pragma unroll
    for (int d = 0; d < Dim / kFragment; ++d) {
      for (int i = 2 * half; i < Sums::kCount; i += 4) {
        const int col = first_value + d * kFragment + Sums::col(i);
        if (col < dim) store(partial + col, Floats<2>{state.out[d][i], state.out[d][i + 1]});
      }
    }
  }

  // One element over the first `used` splits, of which at least one saw a key.
  __device__ Merged merged(int head, int col, int used) const {
    float largest = -FLT_MAX;
    float divisor = 0;
    float out = 0;
#pragma unroll 8
    for (int split = 0; split < used; ++split) {
      const float* partial = of(head, split);
      const float next = fmaxf(largest, partial[dim]);
      const float fade = quick_exp2(largest - next);
      const float weight = quick_exp2(partial[dim] - next);
      out = out * fade + weight * partial[col];
      divisor = divisor * fade + weight;
      largest = next;
    }
    return {__fdividef(out, divisor), largest + __log2f(divisor)};
  }
};

inline size_t bytes_per_split(const kernel::PagedAttention& call) {
  const Heads heads(call.in);
  return call.out.rows * heads.queries * Partials::floats_each(heads.dim) * sizeof(float);
}

// The most that the call's scratch has room for.
inline int64_t most_splits(const kernel::PagedAttention& call, int64_t limit = kMaxSplits) {
  return std::clamp<int64_t>(kProductScratchBytes / bytes_per_split(call), 1, limit);
}

inline Partials partials_in_scratch(const Context& context, const kernel::PagedAttention& call, int64_t splits) {
  return {reinterpret_cast<float*>(context.scratch.data()), static_cast<int>(call.in.head_dim),
          static_cast<int>(splits)};
}

// The number that is done soonest, if `places` blocks run at once and each of `pieces` has `tiles` tiles of keys.
inline int64_t quickest_splits(const kernel::PagedAttention& call, int64_t pieces, int64_t places, int64_t tiles) {
  // In the time of a tile: starting a block and writing its results, and merging.
  constexpr int64_t kStartCost = 2;
  constexpr int64_t kMergeCost = 3;
  const auto cost = [&](int64_t splits) {
    return ceil_div(pieces * splits, places) * (ceil_div(tiles, splits) + kStartCost) + (splits > 1 ? kMergeCost : 0);
  };
  int64_t best = 1;
  for (int64_t splits = 2; splits <= most_splits(call); ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

// One split's share of `tiles` tiles of `Size` keys from `key` on. An empty share gets one tile past them all.
struct KeyTiles {
  int key;
  int tiles;

  template <int Size>
  __device__ KeyTiles share(int split, int splits) const {
    const int first = split * tiles / splits;
    const int end = (split + 1) * tiles / splits;
    return first < end ? KeyTiles{key + first * Size, end - first} : KeyTiles{key + tiles * Size, 1};
  }
};

// Writes the call's output from all of the splits, if there are several.
void merge_splits(Context& context, const kernel::PagedAttention& call, const Partials& partials);

}  // namespace ferrule::cuda
