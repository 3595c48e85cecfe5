#include "backend/cuda/matmul/thin_jobs.cuh"

namespace ferrule::cuda {
namespace {

// thin = scale * wide * matrix. A block makes one fragment, and its warps share out the features.
namespace shrink {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kFeatures = 256;
constexpr int kStages = 4;

template <class T, bool RankMajor>
union Shared {
  struct {
    Tile<T, kFragment, kFeatures> wide;
    MatrixTile<T, RankMajor, kFragment, kFeatures> matrix;
  } stages[kStages];
  float of_warp[kWarps][kFragment][kFragment];
};

template <class T, bool RankMajor>
__global__ void __launch_bounds__(kThreads) lora_shrink_kernel(const __grid_constant__ Jobs jobs) {
  auto& shared = shared_as<Shared<T, RankMajor>>();
  const Job& job = jobs.of_this_block();
  const int block = blockIdx.x - job.first_block;
  const int rank_tiles = tiles_in(job.thin.cols, kFragment);
  const int rank = block % rank_tiles * kFragment;
  const int token = block / rank_tiles * kFragment;
  begin_kernel();
  Sums sums;
  pipeline<kStages>(
      tiles_in(job.wide.cols, kFeatures),
      [&](int step, int stage) {
        const int feature = step * kFeatures;
        shared.stages[stage].wide.template fetch<kThreads>(at<T>(job.wide, token, feature), job.wide.stride,
                                                           job.wide.rows - token, job.wide.cols - feature);
        shared.stages[stage].matrix.template fetch<kThreads>(job.matrix, rank, feature);
      },
      [&](int, int stage) {
        for (int first = 0; first < kFeatures; first += kWarps * kFragment) {
          const int feature = first + warp_index() * kFragment;
          multiply_add<T>(sums, shared.stages[stage].wide.left(0, feature),
                          shared.stages[stage].matrix.to_ranks(0, feature));
        }
      });
  for (int i = 0; i < Sums::kCount; ++i) shared.of_warp[warp_index()][Sums::row(i)][Sums::col(i)] = sums[i];
  __syncthreads();
  const int row = threadIdx.x / kFragment;
  const int col = threadIdx.x % kFragment;
  float total = 0;
  for (int warp = 0; warp < kWarps; ++warp) total += shared.of_warp[warp][row][col];
  if (token + row < job.thin.rows && rank + col < job.thin.cols) {
    *at<T>(job.thin, token + row, rank + col) = static_cast<T>(total * job.scale);
  }
}

template <bool RankMajor>
void run(Context& context, ThinProducts list) {
  Jobs jobs;
  for (const ThinProduct& job : list)
    jobs.add(job, tiles_in(job.thin.rows, kFragment) * tiles_in(job.thin.cols, kFragment));
  with_half(list[0].wide.dtype, [&]<class T>(T) {
    launch(context, lora_shrink_kernel<T, RankMajor>, {blocks(jobs.blocks), kThreads, sizeof(Shared<T, RankMajor>)},
           jobs);
  });
}

}  // namespace shrink

// wide += scale * thin * matrix.
namespace expand {

constexpr int kTokens = 64;
constexpr int kFeatures = 128;
constexpr int kThreads = kTokens / kFragment * kWarp;

template <class T, bool RankMajor>
__global__ void __launch_bounds__(kThreads) lora_expand_kernel(const __grid_constant__ Jobs jobs) {
  // a holds the ranks of all slices.
  constexpr int kRanks = RankMajor ? 3 * kFragment : kFragment;
  __shared__ Tile<T, kTokens, kFeatures> wide;
  __shared__ Tile<T, kTokens, kRanks> thin;
  __shared__ MatrixTile<T, RankMajor, kRanks, kFeatures> matrix;
  const Job& job = jobs.of_this_block();
  const int block = blockIdx.x - job.first_block;
  const int feature_tiles = tiles_in(job.wide.cols, kFeatures);
  const int feature = block % feature_tiles * kFeatures;
  const int token = block / feature_tiles * kTokens;
  const int rows = job.wide.rows - token;
  const int warp_row = warp_index() * kFragment;
  begin_kernel();

  T* corner = at<T>(job.wide, token, feature);
  wide.template fetch<kThreads>(corner, job.wide.stride, rows, job.wide.cols - feature);
  Sums sums[kFeatures / kFragment];
  for (int rank = 0; rank < job.thin.cols; rank += kRanks) {
    if (rank > 0) __syncthreads();
    thin.template fetch<kThreads>(at<T>(job.thin, token, rank), job.thin.stride, rows, job.thin.cols - rank);
    matrix.template fetch<kThreads>(job.matrix, rank, feature);
    commit_fetches();
    await_fetches<0>();
    for (int k = 0; k < kRanks && rank + k < job.thin.cols; k += kFragment) {
      const Left left = thin.left(warp_row, k);
#pragma unroll
      for (int n = 0; n < kFeatures / kFragment; ++n) {
        multiply_add<T>(sums[n], left, matrix.to_features(k, n * kFragment));
      }
    }
  }
#pragma unroll
  for (int n = 0; n < kFeatures / kFragment; ++n) {
    for (int i = 0; i < Sums::kCount; i += 2) {
      T* place = &wide.values[warp_row + Sums::row(i)][n * kFragment + Sums::col(i)];
      const auto old = load<2>(place);
      *reinterpret_cast<uint32_t*>(place) =
          pair_of<T>(old[0] + job.scale * sums[n][i], old[1] + job.scale * sums[n][i + 1]);
    }
  }
  __syncthreads();
  wide.template write_to<kThreads>(corner, job.wide.stride, rows, job.wide.cols - feature);
}

template <bool RankMajor>
void run(Context& context, ThinProducts list) {
  Jobs jobs;
  for (const ThinProduct& job : list)
    jobs.add(job, tiles_in(job.wide.rows, kTokens) * tiles_in(job.wide.cols, kFeatures));
  with_half(list[0].wide.dtype, [&]<class T>(T) {
    launch(context, lora_expand_kernel<T, RankMajor>, {blocks(jobs.blocks), kThreads}, jobs);
  });
}

}  // namespace expand

// matrix += scale * wide' * thin, in float32. A block sums over all tokens, so that a run can be repeated exactly:
// in 16-bit training the last bits of a gradient soon grow into visible changes of the loss.
namespace gradient {

constexpr int kTokens = 128;
constexpr int kFeatures = 64;
constexpr int kThreads = kFeatures / kFragment * kWarp;
constexpr int kStages = 4;

template <class T>
struct Stage {
  Tile<T, kTokens, kFeatures> wide;
  Tile<T, kTokens, kFragment> thin;
};

template <class T>
__global__ void __launch_bounds__(kThreads) lora_gradient_kernel(const __grid_constant__ Jobs jobs, bool waits) {
  auto& stages = shared_as<Stage<T>[kStages]>();
  const Job& job = jobs.of_this_block();
  const int block = blockIdx.x - job.first_block;
  const int rank_tiles = tiles_in(job.thin.cols, kFragment);
  const int rank = block % rank_tiles * kFragment;
  const int feature = block / rank_tiles * kFeatures;
  release_successor();
  if (waits) wait_for_predecessor();
  Sums sums;
  pipeline<kStages>(
      tiles_in(job.wide.rows, kTokens),
      [&](int step, int stage) {
        const int token = step * kTokens;
        const int rows = job.wide.rows - token;
        stages[stage].wide.template fetch<kThreads>(at<T>(job.wide, token, feature), job.wide.stride, rows,
                                                    job.wide.cols - feature);
        stages[stage].thin.template fetch<kThreads>(at<T>(job.thin, token, rank), job.thin.stride, rows,
                                                    job.thin.cols - rank);
      },
      [&](int, int stage) {
#pragma unroll
        for (int token = 0; token < kTokens; token += kFragment) {
          multiply_add<T>(sums, stages[stage].wide.left_transposed(token, warp_index() * kFragment),
                          stages[stage].thin.right_transposed(token, 0));
        }
      });
#pragma unroll
  for (int i = 0; i < Sums::kCount; i += 2) {
    const int own_feature = feature + warp_index() * kFragment + Sums::row(i);
    const int own_rank = rank + Sums::col(i);
    if (own_feature >= job.wide.cols || own_rank >= job.thin.cols) continue;
    // Atomic, since two products of a launch may share an adapter.
    for (int next = 0; next < 2; ++next) {
      atomicAdd(job.rank_major ? at<float>(job.matrix, own_rank + next, own_feature)
                               : at<float>(job.matrix, own_feature, own_rank + next),
                job.scale * sums[i + next]);
    }
  }
  // The others leave at once, to make room.
  if (blockIdx.x == gridDim.x - 1) wait_for_predecessor();
}

void run(Context& context, ThinProducts list, bool waits) {
  Jobs jobs;
  for (const ThinProduct& job : list)
    jobs.add(job, tiles_in(job.wide.cols, kFeatures) * tiles_in(job.thin.cols, kFragment));
  with_half(list[0].wide.dtype, [&]<class T>(T) {
    launch(context, lora_gradient_kernel<T>, {blocks(jobs.blocks), kThreads, kStages * sizeof(Stage<T>)}, jobs, waits);
  });
}

}  // namespace gradient
}  // namespace

void make_thin(Context& context, ThinProducts products) {
  products[0].rank_major ? shrink::run<true>(context, products) : shrink::run<false>(context, products);
}

void add_to_wide(Context& context, ThinProducts products) {
  products[0].rank_major ? expand::run<true>(context, products) : expand::run<false>(context, products);
}

void add_to_matrix(Context& context, ThinProducts products) { gradient::run(context, products, true); }

void add_to_matrix_alongside(Context& context, ThinProducts products) { gradient::run(context, products, false); }

}  // namespace ferrule::cuda
