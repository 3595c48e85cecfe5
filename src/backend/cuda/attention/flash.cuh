#pragma once

#include <cfloat>

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/tiles.cuh"

// The core of FlashAttention: a warp holds 16 queries, and folds in one tile of keys after another.
namespace ferrule::cuda {

constexpr int kFlashTile = 64;  // queries of a block
constexpr int kFlashThreads = kFlashTile / kFragment * kWarp;
constexpr float kLog2E = 1.4426950408889634F;

// Keys in a stage. Two stages must fit in the 99 KiB of shared memory that consumer GPUs give a block.
__host__ __device__ constexpr int stage_keys(int64_t head_dim) { return is_wide(head_dim) ? 32 : 64; }
// Blocks that share a multiprocessor's registers.
__host__ __device__ constexpr int resident_blocks(int64_t head_dim) { return is_wide(head_dim) ? 2 : 3; }

__device__ inline float quick_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Turns a score into its probability, and that one's gradient into the score's.
__device__ inline void differentiate(float& score, float& gradient, const QueryFacts& query, bool seen, float scale) {
  score = seen ? quick_exp2(score * (scale * kLog2E) - query.log_sum_exp * kLog2E) : 0;
  gradient = score * (gradient - query.delta);
}

// The keys that one query sees, both ends included.
struct KeyRange {
  int first;
  int last;
  __device__ bool holds(int key) const { return key >= first && key <= last; }
};

// The ranges of a lane's two rows, and what follows for the whole warp.
struct WarpRanges {
  KeyRange of_half[2];
  KeyRange any;  // no query sees a key outside it
  KeyRange all;  // every query sees the keys in it

  // range_of(row) is asked about the warp's 16 rows. Neither end may fall from one row to the next.
  template <class RangeOf>
  __device__ explicit WarpRanges(RangeOf range_of)
      : of_half{range_of(Sums::row_of_half(0)), range_of(Sums::row_of_half(1))},
        any{__shfl_sync(kAllLanes, of_half[0].first, 0), __shfl_sync(kAllLanes, of_half[1].last, kWarp - 1)},
        all{__shfl_sync(kAllLanes, of_half[1].first, kWarp - 1), __shfl_sync(kAllLanes, of_half[0].last, 0)} {}

  __device__ bool sees_none(int key, int count) const { return key > any.last || key + count <= any.first; }
  __device__ bool sees_all(int key, int count) const { return key >= all.first && key + count - 1 <= all.last; }
};

template <class T, int Dim>
struct KeyStage {
  Tile<T, stage_keys(Dim), Dim> k;
  Tile<T, stage_keys(Dim), Dim> v;

  // The same memory as a tile of queries.
  __device__ Tile<T, kFlashTile, Dim>& as_queries() {
    static_assert(sizeof(KeyStage) >= sizeof(Tile<T, kFlashTile, Dim>));
    return *reinterpret_cast<Tile<T, kFlashTile, Dim>*>(this);
  }
};

// Two stages of keys take turns in shared memory.
template <class T, int Dim>
struct KeyStages {
  KeyStage<T, Dim> stages[2];

  // For the queries and the output, while no keys need it.
  __device__ auto& passage() { return stages[1].as_queries(); }
  // The whole block calls this once the stage has landed.
  __device__ const KeyStage<T, Dim>& open(int stage) { return stages[stage]; }
};

// A warp's 16 weighted sums of values, as the keys pass by.
template <int Dim>
struct Softmax {
  Sums out[Dim / kFragment];
  float largest[2] = {-FLT_MAX, -FLT_MAX};  // scores are in base 2
  float divisor[2] = {};                    // this lane's share, until finish()
  float fade[2];

  // Turns products with the keys from number `key` on into weights. Call fade_out() before adding their values.
  template <int Parts>
  __device__ void weigh(Sums (&scores)[Parts], int key, const WarpRanges& ranges, float scale) {
    if (!ranges.sees_all(key, Parts * kFragment)) {
      for_each_score(scores, [&](float& score, int half, int col) {
        if (!ranges.of_half[half].holds(key + col)) score = -INFINITY;
      });
    }
    const float factor = scale * kLog2E;
    float next[2] = {-INFINITY, -INFINITY};
    for_each_score(scores, [&](float& score, int half, int) { next[half] = fmaxf(next[half], score); });
    for (int half = 0; half < 2; ++half) {
      next[half] = fmaxf(reduce_lanes(next[half], 4, Larger{}) * factor, largest[half]);
      fade[half] = quick_exp2(largest[half] - next[half]);
      largest[half] = next[half];
      divisor[half] *= fade[half];
    }
    for_each_score(scores, [&](float& score, int half, int) {
      score = quick_exp2(fmaf(score, factor, -largest[half]));
      divisor[half] += score;
    });
  }

  __device__ void fade_out() {
    for_each_score(out, [&](float& value, int half, int) { value *= fade[half]; });
  }

  // Divides by the softmax's divisor. A row that saw no key stays zero.
  __device__ void finish() {
    float factor[2];
    for (int half = 0; half < 2; ++half) {
      divisor[half] = reduce_lanes(divisor[half], 4);
      factor[half] = divisor[half] == 0 ? 0 : 1 / divisor[half];
    }
    for_each_score(out, [&](float& value, int half, int) { value *= factor[half]; });
  }

  // After finish().
  __device__ float log2_sum_exp(int half) const { return largest[half] + log2f(divisor[half]); }

  template <int Parts, class Body>
  __device__ static void for_each_score(Sums (&sums)[Parts], Body body) {
#pragma unroll
    for (int n = 0; n < Parts; ++n) {
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) body(sums[n][i], Sums::half(i), n * kFragment + Sums::col(i));
    }
  }
};

// It sums `Values` of the values' columns.
template <class T, int Dim, int Values = Dim>
struct FlashState : Softmax<Values> {
  static constexpr int kParts = Dim / kFragment;
  Left q[kParts];

  template <class Queries>
  __device__ void take_queries(const Queries& tile, int row) {
#pragma unroll
    for (int d = 0; d < kParts; ++d) q[d] = tile.left(row, d * kFragment);
  }

  // Folds in `Keys` rows of the stage from `row` on, of which the first is key number `key`.
  template <int Keys>
  __device__ void fold(const KeyStage<T, Dim>& stage, int row, int key, const WarpRanges& ranges, float scale,
                       int first_value = 0) {
    constexpr int kKeyParts = Keys / kFragment;
    if (ranges.sees_none(key, Keys)) return;
    Sums scores[kKeyParts];
#pragma unroll
    for (int d = 0; d < kParts; ++d) {
#pragma unroll
      for (int n = 0; n < kKeyParts; ++n) {
        multiply_add<T>(scores[n], q[d], stage.k.right(row + n * kFragment, d * kFragment));
      }
    }
    this->weigh(scores, key, ranges, scale);
    this->fade_out();
#pragma unroll
    for (int n = 0; n < kKeyParts; ++n) {
      const Left weights = scores[n].template rounded<T>();
#pragma unroll
      for (int d = 0; d < Values / kFragment; ++d) {
        multiply_add<T>(this->out[d], weights,
                        stage.v.right_transposed(row + n * kFragment, first_value + d * kFragment));
      }
    }
  }
};

// Attends with one head of `rows` queries, at most a tile, from `token` on, over `tiles` tiles from key `first` on.
// fetch_keys(stage, key) starts to read the tile that begins at `key`.
template <class T, int Dim, class Stages, class FetchKeys>
__device__ void attend_tile(FlashState<T, Dim>& state, Stages& stages, const kernel::AttentionInputs& in, int token,
                            int rows, int head, int first, int tiles, const WarpRanges& ranges, FetchKeys fetch_keys) {
  constexpr int kKeys = stage_keys(Dim);
  const int dim = static_cast<int>(in.head_dim);
  stages.passage().template fetch<kFlashThreads>(at<T>(in.q, token, head * dim), in.q.stride, rows, dim);
  pipeline<2>(
      tiles, [&](int step, int stage) { fetch_keys(stage, first + step * kKeys); },
      [&](int step, int stage) {
        state.template fold<kKeys>(stages.open(stage), 0, first + step * kKeys, ranges, in.scale);
      },
      [&] {
        state.take_queries(stages.passage(), warp_index() * kFragment);
        __syncthreads();
      });
  state.finish();
}

template <class T, int Dim, class Stages>
__device__ void write_tile(const FlashState<T, Dim>& state, Stages& stages, const Tensor& out, int token, int rows,
                           int head, int dim) {
#pragma unroll
  for (int d = 0; d < Dim / kFragment; ++d) stages.passage().put(warp_index() * kFragment, d * kFragment, state.out[d]);
  __syncthreads();
  stages.passage().template write_to<kFlashThreads>(at<T>(out, token, head * dim), out.stride, rows, dim);
}

}  // namespace ferrule::cuda
