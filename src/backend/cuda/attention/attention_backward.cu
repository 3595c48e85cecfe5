#include <bit>

#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/hopper/attention.h"

// Some blocks own a tile of keys and make dk and dv, the others own a tile of queries and make dq. Both work out
// the probabilities anew, which costs less than adding up dq atomically. With wide heads the registers hold only one
// gradient, so dk and dv have blocks of their own.
namespace ferrule::cuda {
namespace {

constexpr int kFactsThreads = 256;

// Rows that pass by at a time, and stages of those. Wide heads then take exactly the 99 KiB that consumer GPUs allow.
template <int Dim>
constexpr int kStep = is_wide(Dim) ? 16 : 32;
template <int Dim>
constexpr int kStepParts = kStep<Dim> / kFragment;
template <int Dim>
constexpr int kStages = is_wide(Dim) ? 2 : 3;

// `lanes` neighbouring threads share each head of each token.
template <class T, int N>
__global__ void query_facts_kernel(kernel::AttentionBackward call, Heads heads, unsigned lanes, QueryFacts* facts,
                                   int* counter) {
  begin_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *counter = 0;
  const kernel::Attention& forward = call.forward;
  const unsigned index = blockIdx.x * (kFactsThreads / lanes) + threadIdx.x / lanes;
  const int token = index / heads.queries;
  const int head = index % heads.queries;
  const bool present = token < call.dout.rows;
  const bool writes = present && threadIdx.x % lanes == 0;
  QueryFacts own{};
  if (writes) own = {*at<float>(forward.log_sum_exp, head, token), 0, first_key(forward.in, token)};
#pragma unroll 2
  for (int col = threadIdx.x % lanes * N; present && col < heads.dim; col += lanes * N) {
    const auto out = load<T, N>(forward.out, token, head * heads.dim + col);
    const auto dout = load<T, N>(call.dout, token, head * heads.dim + col);
    for (int i = 0; i < N; ++i) own.delta += out[i] * dout[i];
  }
  own.delta = reduce_lanes(own.delta, lanes);
  if (writes) facts[head * call.dout.rows + token] = own;
}

// Each pair of tiles holds k and v, or q and dout.
template <class T, int Dim>
struct Shared {
  Tile<T, kFlashTile, Dim> owned[2];
  Tile<T, kStep<Dim>, Dim> passing[kStages<Dim>][2];

  // A passing query's facts lie in the padding of its row.
  __device__ QueryFacts& facts(int stage, int row) {
    static_assert(sizeof(QueryFacts) == kPack * sizeof(T) && sizeof(Shared) <= 99 * 1024);
    return *reinterpret_cast<QueryFacts*>(&passing[stage][0].values[row][Dim]);
  }
};

template <class T, int Rows, int Dim>
__device__ void fetch_pair(Tile<T, Rows, Dim> (&tiles)[2], const Tensor& first, const Tensor& second, int row, int head,
                           int dim) {
  const int rows = static_cast<int>(first.rows) - row;
  tiles[0].template fetch<kFlashThreads>(at<T>(first, row, head * dim), first.stride, rows, dim);
  tiles[1].template fetch<kFlashThreads>(at<T>(second, row, head * dim), second.stride, rows, dim);
}

// sums += weights * tile.
template <class T, int Dim>
__device__ void add_weighted_rows(Sums (&sums)[Dim / kFragment], const Sums (&weights)[kStepParts<Dim>],
                                  const Tile<T, kStep<Dim>, Dim>& tile) {
#pragma unroll
  for (int n = 0; n < kStepParts<Dim>; ++n) {
    const Left left = weights[n].template rounded<T>();
#pragma unroll
    for (int d = 0; d < Dim / kFragment; ++d) {
      multiply_add<T>(sums[d], left, tile.right_transposed(n * kFragment, d * kFragment));
    }
  }
}

// The warp's owned rows times the passing ones: scores from the first tiles, and the gradients of the
// probabilities, if `Both`, from the second. owned(tile, d) gives a fragment.
template <bool Both, class T, int Dim, class Owned>
__device__ void multiply_pairs(Sums (&scores)[kStepParts<Dim>], Sums (&dprobabilities)[kStepParts<Dim>], Owned owned,
                               const Tile<T, kStep<Dim>, Dim> (&passing)[2]) {
#pragma unroll
  for (int d = 0; d < Dim / kFragment; ++d) {
    const Left first = owned(0, d);
    const Left second = Both ? owned(1, d) : Left{};
#pragma unroll
    for (int n = 0; n < kStepParts<Dim>; ++n) {
      multiply_add<T>(scores[n], first, passing[0].right(n * kFragment, d * kFragment));
      if (Both) multiply_add<T>(dprobabilities[n], second, passing[1].right(n * kFragment, d * kFragment));
    }
  }
}

template <class T, int Dim>
__device__ void write_gradient(const Tensor& target, int row, int head, int dim, const Sums (&sums)[Dim / kFragment],
                               float factor, Tile<T, kFlashTile, Dim>& passage) {
#pragma unroll
  for (int d = 0; d < Dim / kFragment; ++d) passage.put(warp_index() * kFragment, d * kFragment, sums[d], factor);
  __syncthreads();
  passage.template write_to<kFlashThreads>(at<T>(target, row, head * dim), target.stride, target.rows - row, dim);
}

// How many steps of queries, from `key` on, see a key of its tile.
template <int Dim>
__device__ int count_query_steps(const QueryFacts* facts, int tokens, int key) {
  for (int steps = 0;; steps += kFlashThreads) {
    const int token = key + (steps + static_cast<int>(threadIdx.x)) * kStep<Dim>;
    const int found = __syncthreads_count(token < tokens && facts[token].first_key < key + kFlashTile);
    if (found < kFlashThreads) return steps + found;
  }
}

template <class T, int Dim, bool MakesDk, bool MakesDv>
__device__ void key_gradients(const kernel::AttentionBackward& call, const Heads& heads, const QueryFacts* facts,
                              int key, int key_head) {
  auto& shared = shared_as<Shared<T, Dim>>();
  const kernel::AttentionInputs& in = call.forward.in;
  const int tokens = static_cast<int>(in.q.rows);
  const int warp_row = warp_index() * kFragment;
  fetch_pair(shared.owned, in.k, in.v, key, key_head, heads.dim);
  const int head_steps = count_query_steps<Dim>(facts, tokens, key);
  Sums dk[Dim / kFragment];
  Sums dv[Dim / kFragment];
  pipeline<kStages<Dim>>(
      head_steps * heads.group,
      [&](int step, int stage) {
        const int head = key_head * heads.group + step / head_steps;
        const int token = key + step % head_steps * kStep<Dim>;
        fetch_pair(shared.passing[stage], in.q, call.dout, token, head, heads.dim);
        if (const int row = threadIdx.x; row < kStep<Dim>) {
          fetch_pack(shared_address(&shared.facts(stage, row)), facts + int64_t{head} * tokens + token + row,
                     token + row < tokens);
        }
      },
      [&](int step, int stage) {
        const int token = key + step % head_steps * kStep<Dim>;
        const int warp_key = key + warp_row;
        if (token + kStep<Dim> <= warp_key || shared.facts(stage, 0).first_key >= warp_key + kFragment) return;
        Sums scores[kStepParts<Dim>];
        Sums gradients[kStepParts<Dim>];
        multiply_pairs<MakesDk>(
            scores, gradients, [&](int tile, int d) { return shared.owned[tile].left(warp_row, d * kFragment); },
            shared.passing[stage]);
    // Queries past the last token are all zeros, and add nothing.
#pragma unroll
        for (int n = 0; n < kStepParts<Dim>; ++n) {
#pragma unroll
          for (int i = 0; i < Sums::kCount; ++i) {
            const int col = n * kFragment + Sums::col(i);
            const QueryFacts query = shared.facts(stage, col);
            const bool seen = KeyRange{query.first_key, token + col}.holds(warp_key + Sums::row(i));
            differentiate(scores[n][i], gradients[n][i], query, seen, in.scale);
          }
        }
        if (MakesDv) add_weighted_rows(dv, scores, shared.passing[stage][1]);
        if (MakesDk) add_weighted_rows(dk, gradients, shared.passing[stage][0]);
      });
  if (MakesDk) write_gradient(call.dk, key, key_head, heads.dim, dk, in.scale, shared.owned[0]);
  if (MakesDv) write_gradient(call.dv, key, key_head, heads.dim, dv, 1, shared.owned[1]);
}

template <class T, int Dim>
__device__ void query_gradients(const kernel::AttentionBackward& call, const Heads& heads, const QueryFacts* facts,
                                int token, int head) {
  auto& shared = shared_as<Shared<T, Dim>>();
  const kernel::AttentionInputs& in = call.forward.in;
  const int last = min(token + kFlashTile, static_cast<int>(in.q.rows)) - 1;
  const int warp_row = warp_index() * kFragment;
  fetch_pair(shared.owned, in.q, call.dout, token, head, heads.dim);
  facts += head * in.q.rows;
  const auto token_of = [&](int row) { return min(token + warp_row + row, last); };
  const int first = facts[token].first_key;
  const QueryFacts queries[2] = {facts[token_of(Sums::row_of_half(0))], facts[token_of(Sums::row_of_half(1))]};
  const WarpRanges ranges([&](int row) { return KeyRange{facts[token_of(row)].first_key, token_of(row)}; });
  constexpr int kHeld = is_wide(Dim) ? 1 : 2;  // owned tiles that stay in registers
  Left held[kHeld][Dim / kFragment] = {};
  const auto owned = [&](int tile, int d) {
    return tile < kHeld ? held[tile % kHeld][d] : shared.owned[tile].left(warp_row, d * kFragment);
  };
  Sums dq[Dim / kFragment];
  pipeline<kStages<Dim>>(
      (last - first) / kStep<Dim> + 1,
      [&](int step, int stage) {
        fetch_pair(shared.passing[stage], in.k, in.v, first + step * kStep<Dim>, head / heads.group, heads.dim);
      },
      [&](int step, int stage) {
        const int key = first + step * kStep<Dim>;
        if (ranges.sees_none(key, kStep<Dim>)) return;
        Sums scores[kStepParts<Dim>];
        Sums gradients[kStepParts<Dim>];
        multiply_pairs<true>(scores, gradients, owned, shared.passing[stage]);
#pragma unroll
        for (int n = 0; n < kStepParts<Dim>; ++n) {
#pragma unroll
          for (int i = 0; i < Sums::kCount; ++i) {
            const bool seen = ranges.of_half[Sums::half(i)].holds(key + n * kFragment + Sums::col(i));
            differentiate(scores[n][i], gradients[n][i], queries[Sums::half(i)], seen, in.scale);
          }
        }
        add_weighted_rows(dq, gradients, shared.passing[stage][0]);
      },
      [&] {
#pragma unroll
        for (int d = 0; d < Dim / kFragment; ++d) {
          for (int tile = 0; tile < kHeld; ++tile) held[tile][d] = shared.owned[tile].left(warp_row, d * kFragment);
        }
      });
  write_gradient(call.dq, token, head, heads.dim, dq, in.scale, shared.owned[0]);
}

// The blocks with the most work come first: early keys, then late queries.
template <class T, int Dim>
__global__ void __launch_bounds__(kFlashThreads, 2)
    flash_backward_kernel(kernel::AttentionBackward call, Heads heads, const QueryFacts* facts, unsigned key_blocks) {
  begin_kernel();
  if (blockIdx.x < key_blocks) {
    const unsigned block = blockIdx.x / key_passes(Dim);
    const int key = block / heads.keys * kFlashTile;
    if constexpr (is_wide(Dim)) {
      blockIdx.x % 2 == 0 ? key_gradients<T, Dim, true, false>(call, heads, facts, key, block % heads.keys)
                          : key_gradients<T, Dim, false, true>(call, heads, facts, key, block % heads.keys);
    } else {
      key_gradients<T, Dim, true, true>(call, heads, facts, key, block % heads.keys);
    }
  } else {
    const unsigned block = gridDim.x - 1 - blockIdx.x;
    query_gradients<T, Dim>(call, heads, facts, block / heads.queries * kFlashTile, block % heads.queries);
  }
}

bool is_tuned(const kernel::AttentionBackward& call) {
  return fits_tensor_cores(call.forward.in, call.forward.out, call.dout, call.dq, call.dk, call.dv);
}

}  // namespace

// The facts, and then a counter.
size_t scratch_bytes(const kernel::AttentionBackward& call) {
  return call.dout.rows * Heads(call.forward.in).queries * sizeof(QueryFacts) + sizeof(int);
}

std::string slow_path(const kernel::AttentionBackward& call) {
  return is_tuned(call) ? "" : plain_attention_reason(call.forward.in);
}

void enqueue(Context& context, const kernel::AttentionBackward& call) {
  const kernel::AttentionInputs& in = call.forward.in;
  const Heads heads(in);
  auto* facts = reinterpret_cast<QueryFacts*>(context.scratch.data());
  auto* counter = reinterpret_cast<int*>(facts + in.q.rows * heads.queries);
  const bool tuned = is_tuned(call);
  with_packs(in.q.dtype, tuned, [&]<class T>(T, auto width) {
    const unsigned lanes = std::min<unsigned>(std::bit_ceil<unsigned>(heads.dim / width / 2), kWarp);
    const dim3 grid = blocks(ceil_div<int64_t>(in.q.rows * heads.queries, kFactsThreads / lanes));
    launch(context, query_facts_kernel<T, width()>, {grid, kFactsThreads}, call, heads, lanes, facts, counter);
  });
  if (!tuned) return attend_plainly(context, call, facts);
  if (context.gpu.hopper) return attend_on_hopper(context, call, facts, counter);

  const int64_t tiles = ceil_div<int64_t>(in.q.rows, kFlashTile);
  const int64_t key_blocks = tiles * heads.keys * key_passes(heads.dim);
  with_head_size(in, [&]<class T>(T, auto dim) {
    launch(context, flash_backward_kernel<T, dim()>,
           {blocks(key_blocks + tiles * heads.queries), kFlashThreads, sizeof(Shared<T, dim()>)}, call, heads, facts,
           static_cast<unsigned>(key_blocks));
  });
}

}  // namespace ferrule::cuda
