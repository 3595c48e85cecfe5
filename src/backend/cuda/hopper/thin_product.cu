#include <bit>

#include "backend/cuda/activations.cuh"
#include "backend/cuda/hopper/instructions.cuh"
#include "backend/cuda/hopper/thin_product.h"
#include "backend/cuda/matmul/thin_jobs.cuh"

// A block takes enough tokens that the adapter is a small part of what it reads. To fill the GPU even so, the blocks
// of a cluster share out the features, and add up their sums through each other's shared memory.
namespace ferrule::cuda {
namespace {

constexpr int kThreads = 8 * kWarp;
constexpr int kFeatures = 128;  // in a stage
constexpr int kHalves = 2;      // of those, each with its own warps
constexpr int kMaxSplits = 8;

// The stages that fall to this block of its cluster.
struct Share {
  int split;
  int splits;
  int first;
  int count;

  __device__ Share(int64_t features, int splits) : split(blockIdx.x % splits), splits(splits) {
    const int steps = tiles_in(features, kFeatures);
    first = split * steps / splits;
    count = (split + 1) * steps / splits - first;
  }
  __device__ int feature(int step) const { return (first + step) * kFeatures; }
};

int splits_of(const Gpu& gpu, int blocks_on_each, unsigned clusters) {
  return std::clamp(static_cast<int>(std::bit_floor(blocks_on_each * gpu.multiprocessors / clusters)), 1, +kMaxSplits);
}

// Adds a warp's 16 tokens over its half of a stage.
template <class Wide, class Matrix, int Parts>
__device__ void multiply_half(Sums (&sums)[Parts], const Wide& wide, const Matrix& matrix, int row, int half,
                              int ranks) {
#pragma unroll
  for (int k = 0; k < kFeatures / kHalves; k += kFragment) {
    const int feature = half * kFeatures / kHalves + k;
    const Left left = wide.left(row, feature);
#pragma unroll
    for (int n = 0; n < Parts; ++n) {
      if (n * kFragment < ranks) multiply_add<Bf16>(sums[n], left, matrix.to_ranks(n * kFragment, feature));
    }
  }
}

template <int Tokens, int Ranks>
struct PartialSums {
  float values[kHalves][Tokens][Ranks];

  __device__ void put(const Sums (&sums)[Ranks / kFragment], int row, int half) {
#pragma unroll
    for (int n = 0; n < Ranks / kFragment; ++n) {
      for (int i = 0; i < Sums::kCount; i += 2) {
        store(&values[half][row + Sums::row(i)][n * kFragment + Sums::col(i)], Floats<2>{sums[n][i], sums[n][i + 1]});
      }
    }
  }

  // Each block finishes its share of the tokens, once all have put their sums.
  __device__ void add_up(const ThinProduct& job, const Share& share, int token, int rank) const {
    const int row_quads = min(static_cast<int>(job.thin.cols) - rank, Ranks) / 4;
    for (int quad = threadIdx.x; quad < Tokens / share.splits * row_quads; quad += kThreads) {
      const int row = share.split * Tokens / share.splits + quad / row_quads;
      const int col = quad % row_quads * 4;
      Floats<4> total{};
#pragma unroll
      for (int i = 0; i < kMaxSplits * kHalves; ++i) {
        Floats<4> part{};
        if (i / kHalves < share.splits)
          part = read_from_block(shared_address(&values[i % kHalves][row][col]), i / kHalves);
        for (int j = 0; j < 4; ++j) total[j] += part[j];
      }
      for (int j = 0; j < 4; ++j) total[j] *= job.scale;
      if (token + row < job.thin.rows) store<Bf16>(job.thin, token + row, rank + col, total);
    }
  }
};

// The other blocks may still be reading this one's sums.
__device__ void outlast_cluster() {
  __syncwarp();
  sync_cluster();
}

namespace plain {

constexpr int kTokens = 64;
constexpr int kBlocksOnEach = 2;

template <bool RankMajor>
struct Shared {
  // a holds the ranks of all slices.
  static constexpr int kRanks = RankMajor ? 3 * kFragment : kFragment;
  static constexpr int kStages = RankMajor ? 3 : 4;

  struct Stage {
    Tile<Bf16, kTokens, kFeatures> wide;
    MatrixTile<Bf16, RankMajor, kRanks, kFeatures> matrix;
  };
  union {
    Stage stages[kStages];
    PartialSums<kTokens, kRanks> sums;
  };
};

template <bool RankMajor>
__global__ void __launch_bounds__(kThreads, kBlocksOnEach)
    thin_product_kernel(const __grid_constant__ Jobs jobs, int splits) {
  constexpr int kRanks = Shared<RankMajor>::kRanks;
  auto& shared = shared_as<Shared<RankMajor>>();
  const Job& job = jobs.of_this_block();
  const Share share(job.wide.cols, splits);
  const int cluster = (blockIdx.x - job.first_block) / splits;
  const int rank_tiles = tiles_in(job.thin.cols, kRanks);
  const int rank = cluster % rank_tiles * kRanks;
  const int token = cluster / rank_tiles * kTokens;
  const int row = warp_index() / kHalves * kFragment;
  const int half = warp_index() % kHalves;
  begin_kernel();

  Sums sums[kRanks / kFragment];
  pipeline<Shared<RankMajor>::kStages>(
      share.count,
      [&](int step, int stage) {
        const int feature = share.feature(step);
        shared.stages[stage].wide.template fetch<kThreads>(at<Bf16>(job.wide, token, feature), job.wide.stride,
                                                           job.wide.rows - token, job.wide.cols - feature);
        shared.stages[stage].matrix.template fetch<kThreads>(job.matrix, rank, feature);
      },
      [&](int, int stage) {
        multiply_half(sums, shared.stages[stage].wide, shared.stages[stage].matrix, row, half, job.thin.cols - rank);
      });
  shared.sums.put(sums, row, half);
  sync_cluster();
  shared.sums.add_up(job, share, token, rank);
  outlast_cluster();
}

template <bool RankMajor>
void run(Context& context, ThinProducts list) {
  const auto clusters_of = [](const ThinProduct& job) {
    return tiles_in(job.thin.rows, kTokens) * tiles_in(job.thin.cols, Shared<RankMajor>::kRanks);
  };
  unsigned clusters = 0;
  for (const ThinProduct& job : list) clusters += clusters_of(job);
  const int splits = splits_of(context.gpu, kBlocksOnEach, clusters);
  Jobs jobs;
  for (const ThinProduct& job : list) jobs.add(job, clusters_of(job) * splits);
  launch(context, thin_product_kernel<RankMajor>, {blocks(jobs.blocks), kThreads, sizeof(Shared<RankMajor>), splits},
         jobs, splits);
}

}  // namespace plain

// The wide values are not fetched but computed, for the gate's slice and the other at once.
namespace gated {

constexpr int kTokens = 32;
constexpr int kSlices = 2;
constexpr int kBlocksOnEach = 4;
constexpr int kRowPacks = kFeatures / kPack;
constexpr int kOwnPacks = kTokens * kRowPacks / kThreads;

struct Plan {
  kernel::ActivateBackward call;
  Gate gate;
  ThinProduct slices[kSlices];
};

struct Shared {
  Tile<Bf16, kTokens, kFeatures> wide[kSlices];
  union {
    MatrixTile<Bf16, false, kFragment, kFeatures> matrices[2][kSlices];
    PartialSums<kTokens, kFragment> sums[kSlices];
  };
};

// Writes a stage's values to memory and to `shared`. All loads come first, so that they are under way together.
__device__ void make_wide(const Plan& plan, int token, int feature, Shared& shared) {
  const kernel::ActivateBackward& call = plan.call;
  const int col = threadIdx.x % kRowPacks * kPack;
  const auto row = [](int i) { return static_cast<int>(i * kThreads + threadIdx.x) / kRowPacks; };
  const auto is_inside = [&](int i) { return token + row(i) < call.dout.rows && feature + col < call.dout.cols; };
  struct {
    Pack<Bf16, kPack> gate, up, dout;
  } inputs[kOwnPacks];
#pragma unroll
  for (int i = 0; i < kOwnPacks; ++i) {
    const auto pack = [&](const Tensor& tensor, int first_col) {
      return is_inside(i) ? read_pack<kPack>(at<Bf16>(tensor, token + row(i), first_col + feature + col))
                          : Pack<Bf16, kPack>{};
    };
    inputs[i] = {pack(call.gate_up, 0), pack(call.gate_up, call.dout.cols), pack(call.dout, 0)};
  }
#pragma unroll
  for (int i = 0; i < kOwnPacks; ++i) {
    const auto [dgate, dup] =
        gate_backward<Bf16>(plan.gate, widened(inputs[i].gate), widened(inputs[i].up), widened(inputs[i].dout));
    store(&shared.wide[0].values[row(i)][col], dgate);
    store(&shared.wide[1].values[row(i)][col], dup);
    if (!is_inside(i)) continue;
    store<Bf16>(call.dgate_up, token + row(i), feature + col, dgate);
    store<Bf16>(call.dgate_up, token + row(i), call.dout.cols + feature + col, dup);
  }
}

// Registers are too few to hold a later stage's inputs, so those wait in the L2 cache.
__device__ void prefetch_inputs(const kernel::ActivateBackward& call, int token, int feature) {
  constexpr int kLine = 128 / sizeof(Bf16);
  constexpr int kRowLines = kFeatures / kLine;
  const int input = threadIdx.x / (kTokens * kRowLines);
  const int row = token + threadIdx.x / kRowLines % kTokens;
  const int col = feature + threadIdx.x % kRowLines * kLine;
  if (input > 2 || row >= call.dout.rows || col >= call.dout.cols) return;
  prefetch(input == 2 ? at<Bf16>(call.dout, row, col) : at<Bf16>(call.gate_up, row, input * call.dout.cols + col));
}

__global__ void __launch_bounds__(kThreads, kBlocksOnEach)
    gated_thin_product_kernel(const __grid_constant__ Plan plan, int splits) {
  auto& shared = shared_as<Shared>();
  const Share share(plan.call.dout.cols, splits);
  const int token = blockIdx.x / splits * kTokens;
  const int slice = warp_index() / kHalves % kSlices;
  const int row = warp_index() / kHalves / kSlices * kFragment;
  const int half = warp_index() % kHalves;
  begin_kernel();

  Sums sums[1];
  pipeline<2>(
      share.count,
      [&](int step, int stage) {
        prefetch_inputs(plan.call, token, share.feature(step));
        for (int i = 0; i < kSlices; ++i)
          shared.matrices[stage][i].fetch<kThreads>(plan.slices[i].matrix, 0, share.feature(step));
      },
      [&](int step, int stage) {
        make_wide(plan, token, share.feature(step), shared);
        __syncthreads();
        multiply_half(sums, shared.wide[slice], shared.matrices[stage][slice], row, half, kFragment);
      });
  shared.sums[slice].put(sums, row, half);
  sync_cluster();
  for (int i = 0; i < kSlices; ++i) shared.sums[i].add_up(plan.slices[i], share, token, 0);
  outlast_cluster();
}

}  // namespace gated
}  // namespace

void make_thin_in_clusters(Context& context, ThinProducts products) {
  products[0].rank_major ? plain::run<true>(context, products) : plain::run<false>(context, products);
}

bool can_make_thin_with(const kernel::ActivateBackward& call, ThinProducts products) {
  const auto suits = [&](const ThinProduct& product) {
    return product.wide.cols == call.dout.cols && product.thin.cols <= kFragment;
  };
  return is_plain_gate(call.activation) && products.size() == gated::kSlices && std::ranges::all_of(products, suits) &&
         packed(call.gate_up, call.dout, call.dgate_up);
}

void make_thin_with(Context& context, const kernel::ActivateBackward& call, ThinProducts products) {
  const int clusters = tiles_in(call.dout.rows, gated::kTokens);
  const int splits = splits_of(context.gpu, gated::kBlocksOnEach, clusters);
  launch(context, gated::gated_thin_product_kernel,
         {blocks(clusters * splits), kThreads, sizeof(gated::Shared), splits},
         gated::Plan{call, Gate::of(call.activation), {products[0], products[1]}}, splits);
}

}  // namespace ferrule::cuda
