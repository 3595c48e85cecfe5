#include "backend/cuda/latent/latent.cuh"
#include "backend/cuda/slow_paths.h"

namespace ferrule::cuda {
namespace latent {
namespace {

constexpr int kWarps = 2 * kBlockHeads / kFragment;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTileKeys = 32;
constexpr int kKeyParts = kTileKeys / kFragment;
constexpr int kMostSplits = 128;
constexpr int kMergeCols = 4 * kWarp;
constexpr int kMostMergeWarps = 8;
constexpr int kSplitsAtOnce = 4;

template <class T>
struct Shared {
  Tile<T, kTileKeys, kWidth> tiles[2];  // at first the queries
  float scores[kWarps][kKeyParts][Sums::kCount][kWarp];
};

// The queries have no room in shared memory. So two warps that share 16 heads each keep half of their columns in
// registers, and add up their scores.
template <class T>
__global__ void __launch_bounds__(kThreads, 1) latent_attention_kernel(Plan plan) {
  static_assert(kBlockHeads == 2 * kTileKeys && kThreads == kTileKeys * kRowLanes);
  constexpr int kParts = kWidth / 2 / kFragment;
  begin_kernel();
  const Piece piece(plan);
  if (piece.count <= 0) return;
  const kernel::LatentAttention& call = plan.call;
  auto& shared = shared_as<Shared<T>>();
  const int row = warp_index() / 2 * kFragment;
  const int side = warp_index() % 2;

  for (int tile = 0; tile < 2; ++tile) {
    fetch_rows<kThreads>(shared.tiles[tile], at<T>(call.q, piece.token), plan.width, [&](int own) {
      const int head = piece.first_head + tile * kTileKeys + own;
      return head < plan.heads ? head * plan.width : -1;
    });
  }
  commit_fetches();
  // Each is read a step before it is needed.
  int position = piece.keys.position(piece.first_key + threadIdx.x / kRowLanes);
  await_fetches<0>();
  Left q[kParts];
#pragma unroll
  for (int d = 0; d < kParts; ++d)
    q[d] = shared.tiles[row / kTileKeys].left(row % kTileKeys, (side * kParts + d) * kFragment);
  __syncthreads();

  const WarpRanges ranges = piece.ranges();
  HalfState state;
  const auto fetch = [&](int step, int stage) {
    fetch_rows<kThreads>(shared.tiles[stage], at<T>(call.keys.rows, 0), plan.width, [&](int own) {
      const int64_t offset = position < 0 ? -1 : piece.keys.row_at(position) * call.keys.rows.stride;
      position = piece.keys.position(piece.first_key + (step + 1) * kTileKeys + own);
      return offset;
    });
  };
  pipeline<2>(ceil_div(piece.count, kTileKeys), fetch, [&](int step, int stage) {
    const auto& keys = shared.tiles[stage];
    Sums scores[kKeyParts];
#pragma unroll
    for (int d = 0; d < kParts; ++d) {
#pragma unroll
      for (int n = 0; n < kKeyParts; ++n) {
        multiply_add<T>(scores[n], q[d], keys.right(n * kFragment, (side * kParts + d) * kFragment));
      }
    }
    for (int n = 0; n < kKeyParts; ++n) {
      for (int i = 0; i < Sums::kCount; ++i) shared.scores[warp_index()][n][i][lane_index()] = scores[n][i];
    }
    __syncthreads();
    for (int n = 0; n < kKeyParts; ++n) {
      for (int i = 0; i < Sums::kCount; ++i) scores[n][i] += shared.scores[warp_index() ^ 1][n][i][lane_index()];
    }
    state.weigh(scores, step * kTileKeys, ranges, call.scale);
    state.fade_out();
#pragma unroll
    for (int n = 0; n < kKeyParts; ++n) {
      const Left weights = scores[n].template rounded<T>();
#pragma unroll
      for (int d = 0; d < kValues / 2 / kFragment; ++d) {
        multiply_add<T>(state.out[d], weights,
                        keys.right_transposed(n * kFragment, side * kValues / 2 + d * kFragment));
      }
    }
  });
  piece.write<T>(plan, state, row, side);
}

// A block has some columns of one head, and its warps share the splits.
template <class T>
__global__ void merge_latent_splits_kernel(Plan plan) {
  begin_kernel();
  const kernel::LatentAttention& call = plan.call;
  const int token = blockIdx.x / plan.heads;
  const int head = blockIdx.x % plan.heads;
  const int keys = min(int_at(call.keys.positions, token) + 1, plan.most_keys);
  const int used = ceil_div(keys, plan.keys_per_split(keys));
  const float* log2_divisors = plan.log2_divisors + plan.part_of(token, head, 0);
  float largest = -FLT_MAX;
  for (int split = lane_index(); split < used; split += kWarp) largest = fmaxf(largest, log2_divisors[split]);
  largest = reduce_lanes(largest, kWarp, Larger{});
  float divisor = 0;
  for (int split = lane_index(); split < used; split += kWarp) divisor += quick_exp2(log2_divisors[split] - largest);
  divisor = reduce_lanes(divisor);

  const int warps = blockDim.x / kWarp;
  const int col = blockIdx.y * kMergeCols + lane_index() * 4;
  Floats<4> sums{};
  for (int first = warp_index() * kSplitsAtOnce; first < used && col < plan.values; first += warps * kSplitsAtOnce) {
    // Those past the last repeat it and weigh nothing, so that all loads start at once.
#pragma unroll
    for (int split = first; split < first + kSplitsAtOnce; ++split) {
      const int source = min(split, used - 1);
      const auto part = load<4>(plan.parts + plan.part_of(token, head, source) * plan.values + col);
      const float weight = quick_exp2(log2_divisors[source] - largest) * (split == source ? 1.0F : 0.0F);
      for (int i = 0; i < 4; ++i) sums[i] += weight * part[i];
    }
  }
  __shared__ Floats<4> of_warp[kMostMergeWarps][kWarp];
  of_warp[warp_index()][lane_index()] = sums;
  __syncthreads();
  if (warp_index() != 0 || col >= plan.values) return;
  for (int warp = 1; warp < warps; ++warp) {
    for (int i = 0; i < 4; ++i) sums[i] += of_warp[warp][lane_index()][i];
  }
  for (int i = 0; i < 4; ++i) sums[i] = __fdividef(sums[i], divisor);
  store<T>(call.out, token, head * plan.values + col, sums);
  if (col == 0 && call.log_sum_exp.data != nullptr) {
    *at<float>(call.log_sum_exp, token, head) = (largest + log2f(divisor)) / kLog2E;
  }
}

// As many as fill the GPU once.
int count_splits(const Context& context, const Plan& plan, int64_t pieces) {
  const int64_t floats = plan.call.q.rows * plan.heads * (plan.values + 1);
  const auto with_room = static_cast<int64_t>(kProductScratchBytes / sizeof(float)) / floats;
  const int64_t most =
      std::min<int64_t>({context.gpu.multiprocessors / pieces, with_room, ceil_div(plan.most_keys, kSplitKeys)});
  return static_cast<int>(std::clamp<int64_t>(most, 1, kMostSplits));
}

bool fits_tensor_cores(const kernel::LatentAttention& call) {
  return has_half_packs(call) && call.keys.rows.cols <= kWidth && call.value_dim <= kValues && call.scale > 0;
}

}  // namespace
}  // namespace latent

std::string slow_path(const kernel::LatentAttention& call) {
  if (latent::fits_tensor_cores(call)) return {};
  return "latent attention runs without tensor cores, which need multiples of 8: keys of up to " +
         std::to_string(latent::kWidth) + " elements and values of up to " + std::to_string(latent::kValues);
}

size_t scratch_bytes(const kernel::LatentAttention&) { return kProductScratchBytes; }

void enqueue(Context& context, const kernel::LatentAttention& call) {
  using namespace latent;
  Plan plan(call);
  if (!fits_tensor_cores(call)) return attend_plainly(context, plan);
  const int64_t pieces = call.q.rows * ceil_div(plan.heads, kBlockHeads);
  plan.splits = count_splits(context, plan, pieces);
  if (plan.splits > 1) {
    plan.parts = reinterpret_cast<float*>(context.scratch.data());
    plan.log2_divisors = plan.parts + call.out.count() * plan.splits;
  }
  const dim3 grid = blocks(pieces, plan.splits);
  with_half(call.q.dtype, [&]<class T>(T) {
    if (context.gpu.hopper) {
      attend_on_hopper(context, plan, grid);
    } else {
      launch(context, latent_attention_kernel<T>, {grid, kThreads, sizeof(Shared<T>)}, plan);
    }
    if (plan.splits == 1) return;
    const int warps = std::min(ceil_div(plan.splits, kSplitsAtOnce), kMostMergeWarps);
    launch(context, merge_latent_splits_kernel<T>,
           {blocks(call.q.rows * plan.heads, ceil_div(plan.values, kMergeCols)), warps * kWarp}, plan);
  });
}

}  // namespace ferrule::cuda
