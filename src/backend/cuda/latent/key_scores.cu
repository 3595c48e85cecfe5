#include "backend/cuda/latent/key_rows.cuh"
#include "backend/cuda/latent/key_scores.h"
#include "backend/cuda/matmul/tile_product.cuh"
#include "backend/cuda/slow_paths.h"

namespace ferrule::cuda {
namespace {

constexpr int kPlainThreads = 256;

// For any type, size and alignment: a thread for each key.
template <class T>
__global__ void plain_scores_kernel(ScoredChunk chunk) {
  begin_kernel();
  const kernel::ChooseKeys& call = chunk.call;
  const int token = chunk.first_token + blockIdx.y;
  const int key = blockIdx.x * kPlainThreads + threadIdx.x;
  const TokenKeys keys(call.keys, token);
  if (key >= keys.size || keys.size <= call.chosen.cols) return;
  const T* row = at<T>(call.keys.rows, keys.row(key));
  const T* q = at<T>(call.q, token);
  float score = 0;
  for (int head = 0; head < call.weights.cols; ++head) {
    float product = 0;
    for (int i = 0; i < call.keys.rows.cols; ++i) product += static_cast<float>(*q++) * static_cast<float>(row[i]);
    score += *at<float>(call.weights, token, head) * fmaxf(product, 0);
  }
  *at<uint32_t>(chunk.ranks, blockIdx.y, key) = rank_of(score);
}

// A warp keeps two slots of queries in its registers: the heads of two tokens, or the halves of one token's.
constexpr int kSlotHeads = 32;
constexpr int kWarpHeads = 2 * kSlotHeads;
constexpr int kDim = 128;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kTileKeys = 128;
constexpr int kLongestSpan = 32 * kTileKeys;

template <class T>
using KeyTile = Tile<T, kTileKeys, kDim>;

struct Sharing {
  int warp_tokens;
  int block_tokens;  // if 1, the warps share out the keys
  int span;          // of keys for each block

  // For one of a warp's rows of queries.
  __device__ int token(int warp, int row) const {
    return (block_tokens == 1 ? 0 : warp * warp_tokens) + (warp_tokens == 2 ? row / kSlotHeads : 0);
  }
  __device__ int head(int row) const { return warp_tokens == 2 ? row % kSlotHeads : row; }
};

template <class T>
class Queries {
  static constexpr int kParts = kWarpHeads / kFragment;

 public:
  // They pass through the tiles, which are free again afterwards.
  __device__ Queries(const kernel::ChooseKeys& call, const Sharing& sharing, int first, int tokens, KeyTile<T>* tiles)
      : is_paired_(sharing.warp_tokens == 2) {
    const auto dim = static_cast<int>(call.keys.rows.cols);
    const auto exists = [&](int token, int head) { return token < tokens && head < call.weights.cols; };
    const int own = sharing.block_tokens == 1 ? 0 : warp_index();
    for (int tile = 0; tile < (sharing.block_tokens == 1 ? 1 : kWarps * kWarpHeads / kTileKeys); ++tile) {
      fetch_rows<kThreads>(tiles[tile], at<T>(call.q, first), dim, [&](int row) {
        const int token = sharing.token((tile * kTileKeys + row) / kWarpHeads, row % kWarpHeads);
        const int head = sharing.head(row % kWarpHeads);
        return exists(token, head) ? token * call.q.stride + head * dim : -1;
      });
    }
    commit_fetches();
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) {
        const int token = sharing.token(own, n * kFragment);
        const int head = sharing.head(n * kFragment) + Sums::col(i);
        if (Sums::half(i) == 0)
          weights_[n][column_of(i)] = exists(token, head) ? *at<float>(call.weights, first + token, head) : 0;
      }
    }
    await_fetches<0>();
    const KeyTile<T>& tile = tiles[own * kWarpHeads / kTileKeys];
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
#pragma unroll
      for (int d = 0; d < kDim / kFragment; ++d) {
        q_[n][d] = tile.right(own * kWarpHeads % kTileKeys + n * kFragment, d * kFragment);
      }
    }
    __syncthreads();
  }

  // Of 16 keys and two slots, each lane gets one score.
  __device__ static int own_key() { return Sums::row_of_half(lane_index() % 2); }
  __device__ static int own_slot() { return lane_index() / 2 % 2; }

  __device__ float score(const KeyTile<T>& tile, int row) const {
    Sums products[kParts];
#pragma unroll
    for (int d = 0; d < kDim / kFragment; ++d) {
      const Left keys = tile.left(row, d * kFragment);
#pragma unroll
      for (int n = 0; n < kParts; ++n) multiply_add<T>(products[n], keys, q_[n][d]);
    }
    float sums[2][2] = {};
#pragma unroll
    for (int n = 0; n < kParts; ++n) {
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) {
        sums[n * kFragment / kSlotHeads][Sums::half(i)] += weights_[n][column_of(i)] * fmaxf(products[n][i], 0);
      }
    }
    const float first = add_and_share(sums[0][0], sums[0][1], 1);
    const float second = add_and_share(sums[1][0], sums[1][1], 1);
    return add_and_share(is_paired_ ? first : first + second, is_paired_ ? second : first + second, 2);
  }

 private:
  // Which of the lane's four columns holds sum i.
  __device__ static int column_of(int i) { return i / 4 * 2 + i % 2; }

  // Of two lanes `distance` apart, the lower gets the sum of their lows, and the upper that of their highs.
  __device__ static float add_and_share(float low, float high, int distance) {
    const bool is_upper = (lane_index() & distance) != 0;
    return (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
  }

  bool is_paired_;
  Right q_[kParts][kDim / kFragment];
  float weights_[kParts][4];
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) scores_kernel(ScoredChunk chunk, Sharing sharing) {
  begin_kernel();
  const kernel::ChooseKeys& call = chunk.call;
  const int first = chunk.first_token + blockIdx.x * sharing.block_tokens;
  const int tokens = min(chunk.first_token + static_cast<int>(chunk.ranks.rows) - first, sharing.block_tokens);
  const int first_key = blockIdx.y * sharing.span;
  const auto needs_scores = [&](int seen) { return seen > first_key && seen > call.chosen.cols; };
  const int own = sharing.token(warp_index(), Queries<T>::own_slot() * kSlotHeads);
  const int own_seen = own < tokens ? int_at(call.keys.positions, first + own) + 1 : 0;
  if (__syncthreads_or(needs_scores(own_seen)) == 0) return;

  KeyTile<T>* tiles = &shared_as<KeyTile<T>>();
  const Queries<T> queries(call, sharing, first, tokens, tiles);
  uint32_t* ranks = at<uint32_t>(chunk.ranks, first + own - chunk.first_token);
  const int warp_keys = sharing.block_tokens == 1 ? kTileKeys / kWarps : kTileKeys;
  const int first_row = warp_index() * warp_keys % kTileKeys;
  // One sequence after another, each by the keys of its last token.
  for (int last = first + tokens - 1; last >= first;) {
    const TokenKeys keys(call.keys, last);
    const int wanted = first + own >= keys.first_token && first + own <= last ? own_seen : 0;
    last = keys.first_token - 1;
    if (!needs_scores(keys.size)) continue;
    pipeline<2>(
        ceil_div(min(keys.size - first_key, sharing.span), kTileKeys),
        [&](int step, int stage) {
          fetch_rows<kThreads>(tiles[stage], at<T>(call.keys.rows, 0), call.keys.rows.cols, [&](int row) {
            const int64_t index = keys.row(first_key + step * kTileKeys + row);
            return index < 0 ? -1 : index * call.keys.rows.stride;
          });
        },
        [&](int step, int stage) {
#pragma unroll 2
          for (int row = first_row; row < first_row + warp_keys; row += kFragment) {
            const float score = queries.score(tiles[stage], row);
            const int key = first_key + step * kTileKeys + row + Queries<T>::own_key();
            if (key < wanted) ranks[key] = rank_of(score);
          }
        });
  }
}

bool fits_tensor_cores(const kernel::ChooseKeys& call) {
  return is_half(call.q.dtype) && packed(call.q, call.keys.rows) && call.keys.rows.cols <= kDim &&
         call.weights.cols <= kWarpHeads;
}

}  // namespace

std::string slow_path(const kernel::ChooseKeys& call) {
  if (call.keys.max_context <= call.chosen.cols || fits_tensor_cores(call)) return {};
  return "the indexer of sparse attention runs without tensor cores, which need at most " + std::to_string(kWarpHeads) +
         " heads of a multiple of 8 up to " + std::to_string(kDim);
}

void score_keys(Context& context, const ScoredChunk& chunk) {
  const kernel::ChooseKeys& call = chunk.call;
  const int64_t keys = call.keys.max_context;
  if (!fits_tensor_cores(call)) {
    const Grid grid{blocks(ceil_div<int64_t>(keys, kPlainThreads), chunk.ranks.rows), kPlainThreads};
    return with_float(call.q.dtype, [&]<class T>(T) { launch(context, plain_scores_kernel<T>, grid, chunk); });
  }
  Sharing sharing{.warp_tokens = call.weights.cols <= kSlotHeads ? 2 : 1};
  sharing.block_tokens = call.keys.block_table && call.keys.max_queries == 1 ? 1 : kWarps * sharing.warp_tokens;
  const auto groups = ceil_div<int64_t>(chunk.ranks.rows, sharing.block_tokens);
  // Long spans pay for reading the queries, and short ones even out the last round of blocks.
  const int64_t enough_blocks = context.gpu.multiprocessors * (sharing.block_tokens == 1 ? 2 : 6);
  sharing.span = static_cast<int>(
      std::min<int64_t>(round_up<int64_t>(ceil_div(groups * keys, enough_blocks), kTileKeys), kLongestSpan));
  with_half(call.q.dtype, [&]<class T>(T) {
    launch(context, scores_kernel<T>,
           {blocks(groups, ceil_div<int64_t>(keys, sharing.span)), kThreads, 2 * sizeof(KeyTile<T>)}, chunk, sharing);
  });
}

}  // namespace ferrule::cuda
