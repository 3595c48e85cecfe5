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
__host__ __device__ constexpr int stage_keys(int64_t head_dim) {
  return is_sliced(head_dim) ? 16 : is_wide(head_dim) ? 32 : 64;
}
// Neighbouring warps that have the same queries, and each a slice of their columns.
__host__ __device__ constexpr int head_slices(int64_t head_dim) { return is_sliced(head_dim) ? 2 : 1; }
__host__ __device__ constexpr int flash_threads(int64_t head_dim) { return head_slices(head_dim) * kFlashThreads; }
// Blocks that share a multiprocessor's registers.
__host__ __device__ constexpr int resident_blocks(int64_t head_dim) {
  return is_sliced(head_dim) ? 1 : is_wide(head_dim) ? 2 : 3;
}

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

// Each of `Slices` neighbouring warps has products over its own columns. This gives all of them the totals, with the
// same bits. The block must meet at a barrier between two calls.
template <int Slices, class... Products>
__device__ void add_up_slices(Products&... products) {
  constexpr int kCount = sizeof...(Products);
  __shared__ Floats<4> of_warp[flash_threads(kernel::kMaxHeadDim) / kWarp][2 * kCount][kWarp];
  Sums* const sums[kCount] = {&products...};
#pragma unroll
  for (int part = 0; part < 2 * kCount; ++part) {
    const float* own = sums[part / 2]->values + part % 2 * 4;
    of_warp[warp_index()][part][lane_index()] = {own[0], own[1], own[2], own[3]};
  }
  const int team = warp_index() / Slices;
  asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(Slices * kWarp) : "memory");
#pragma unroll
  for (int part = 0; part < 2 * kCount; ++part) {
    float* total = sums[part / 2]->values + part % 2 * 4;
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice) {
      const Floats<4> other = of_warp[team * Slices + slice][part][lane_index()];
      for (int i = 0; i < 4; ++i) total[i] = slice == 0 ? other[i] : total[i] + other[i];
    }
  }
}

// A pipeline() whose take() moves rows that the caller is fetching into registers. If those rows lie in the memory of
// the first stages, nothing else is fetched until then.
template <int Stages, bool InStages, class Fetch, class Work, class Take>
__device__ void pipeline_after(int steps, Fetch fetch, Work work, Take take) {
  if constexpr (InStages) {
    commit_fetches();
    await_fetches<0>();
    take();
    __syncthreads();
    pipeline<Stages>(steps, fetch, work);
  } else {
    pipeline<Stages>(steps, fetch, work, take);
  }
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
};

// Two stages of keys take turns in shared memory.
template <class T, int Dim>
struct KeyStages {
  KeyStage<T, Dim> stages[2];

  // The stage that the first fetch leaves alone.
  __device__ KeyStage<T, Dim>& spare() { return stages[1]; }
  // The whole block calls this once the stage has landed.
  template <int Threads>
  __device__ const KeyStage<T, Dim>& open(int stage) {
    return stages[stage];
  }
};

// The queries and the output pass through the memory of the keys: that of one stage, or for sliced heads all of it.
template <class T, int Dim>
using Passage = Tile<T, kFlashTile, Dim>;

template <class T, int Dim, class Stages>
constexpr size_t kFlashSharedBytes = std::max(sizeof(Stages), sizeof(Passage<T, Dim>));

template <class T, int Dim, class Stages>
__device__ Passage<T, Dim>& passage_in(Stages& stages) {
  static_assert(is_sliced(Dim) || sizeof(KeyStage<T, Dim>) >= sizeof(Passage<T, Dim>));
  return *static_cast<Passage<T, Dim>*>(is_sliced(Dim) ? static_cast<void*>(&stages) : &stages.spare());
}

// A warp's 16 weighted sums of values, as the keys pass by.
template <int Dim>
struct Softmax {
  Sums out[Dim / kFragment];
  float largest[2] = {-FLT_MAX, -FLT_MAX};  // scores are in base 2
  float divisor[2] = {};                    // this lane's share, until finish()
  float fade[2];

  // Before any key, and only in one of the states whose results are merged. head_of(row) is asked about the lane's
  // rows.
  template <class HeadOf>
  __device__ void start_with_sinks(const kernel::AttentionInputs& in, HeadOf head_of) {
    if (!has_sinks(in)) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      largest[half] = fmaxf(sink_of(in, head_of(Sums::row_of_half(half))) * kLog2E, -FLT_MAX);
      divisor[half] = 0.25F;  // four lanes share a row
    }
  }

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

// It sums `Values` of the values' columns, from `first_value` on. With sliced heads it also takes only those columns of
// the queries and keys.
template <class T, int Dim, int Values = Dim / head_slices(Dim)>
struct FlashState : Softmax<Values> {
  static constexpr int kParts = (is_sliced(Dim) ? Values : Dim) / kFragment;
  int first_value;
  Left q[kParts];

  __device__ explicit FlashState(int slice) : first_value(Values < Dim ? slice * Values : 0) {}

  __device__ int key_col(int part) const { return (is_sliced(Dim) ? first_value : 0) + part * kFragment; }

  template <class Queries>
  __device__ void take_queries(const Queries& tile, int row) {
#pragma unroll
    for (int d = 0; d < kParts; ++d) q[d] = tile.left(row, key_col(d));
  }

  // Folds in `Keys` rows of the stage from `row` on, of which the first is key number `key`.
  template <int Keys>
  __device__ void fold(const KeyStage<T, Dim>& stage, int row, int key, const WarpRanges& ranges, float scale) {
    constexpr int kKeyParts = Keys / kFragment;
    if (ranges.sees_none(key, Keys)) return;
    Sums scores[kKeyParts];
#pragma unroll
    for (int d = 0; d < kParts; ++d) {
#pragma unroll
      for (int n = 0; n < kKeyParts; ++n) {
        multiply_add<T>(scores[n], q[d], stage.k.right(row + n * kFragment, key_col(d)));
      }
    }
    if constexpr (is_sliced(Dim)) {
      static_assert(kKeyParts == 1);
      add_up_slices<Dim / Values>(scores[0]);
    }
    this->weigh(scores, key, ranges, scale);
    // So few keys seldom bring a new largest score.
    if (!is_sliced(Dim) || __any_sync(kAllLanes, this->fade[0] != 1 || this->fade[1] != 1)) this->fade_out();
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

// The first of the warp's rows in its block's tile of queries.
template <int Dim>
__device__ int warp_query() {
  return warp_index() / head_slices(Dim) * kFragment;
}

// Attends with one head of `rows` queries, at most a tile, from `token` on, over `tiles` tiles from key `first` on.
// fetch_keys(stage, key) starts to read the tile that begins at `key`.
template <class T, int Dim, class Stages, class FetchKeys>
__device__ void attend_tile(FlashState<T, Dim>& state, Stages& stages, const kernel::AttentionInputs& in, int token,
                            int rows, int head, int first, int tiles, const WarpRanges& ranges, FetchKeys fetch_keys) {
  constexpr int kKeys = stage_keys(Dim);
  constexpr int kThreads = flash_threads(Dim);
  const int dim = static_cast<int>(in.head_dim);
  auto& passage = passage_in<T, Dim>(stages);
  passage.template fetch<kThreads>(at<T>(in.q, token, head * dim), in.q.stride, rows, dim);
  pipeline_after<2, is_sliced(Dim)>(
      tiles, [&](int step, int stage) { fetch_keys(stage, first + step * kKeys); },
      [&](int step, int stage) {
        state.template fold<kKeys>(stages.template open<kThreads>(stage), 0, first + step * kKeys, ranges, in.scale);
      },
      [&] {
        state.take_queries(passage, warp_query<Dim>());
        __syncthreads();
      });
  state.finish();
}

template <class T, int Dim, class Stages>
__device__ void write_tile(const FlashState<T, Dim>& state, Stages& stages, const Tensor& out, int token, int rows,
                           int head, int dim) {
  auto& passage = passage_in<T, Dim>(stages);
#pragma unroll
  for (int d = 0; d < Dim / head_slices(Dim) / kFragment; ++d) {
    passage.put(warp_query<Dim>(), state.first_value + d * kFragment, state.out[d]);
  }
  __syncthreads();
  passage.template write_to<flash_threads(Dim)>(at<T>(out, token, head * dim), out.stride, rows, dim);
}

}  // namespace ferrule::cuda
