#include <bit>

#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/hopper/attention.h"

// Some blocks own a tile of keys and make dk and dv, the others own a tile of queries and make dq. Both work out
// the probabilities anew, which costs less than adding up dq atomically. With wide heads the registers hold only one
// gradient, so dk and dv have blocks of their own. With sliced heads four warps share each row, so both fit again.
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

// Neighbouring warps that have the same rows, and each a slice of their columns.
template <int Dim>
constexpr int kSlices = is_sliced(Dim) ? 4 : 1;
template <int Dim>
constexpr int kSliceParts = Dim / kSlices<Dim> / kFragment;
template <int Dim>
constexpr int kKeyPasses = key_passes(Dim / kSlices<Dim>);
template <int Dim>
constexpr int kOwnedRows = flash_threads(Dim) / kWarp / kSlices<Dim> * kFragment;

template <int Dim>
__device__ int warp_row() {
  return warp_index() / kSlices<Dim> * kFragment;
}

template <int Dim>
__device__ int warp_col(int part) {
  return (warp_index() % kSlices<Dim> * kSliceParts<Dim> + part) * kFragment;
}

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

// A block for each head. A sink has no value, so its gradient is its probability times -delta.
__global__ void sink_gradient_kernel(kernel::AttentionBackward call, const QueryFacts* facts) {
  begin_kernel();
  const float sink = sink_of(call.forward.in, blockIdx.x);
  float sum = 0;
  for (int64_t token = threadIdx.x; token < call.dout.rows; token += kFactsThreads) {
    const QueryFacts query = facts[blockIdx.x * call.dout.rows + token];
    sum += expf(sink - query.log_sum_exp) * query.delta;
  }
  sum = reduce_block(sum);
  if (threadIdx.x == 0) *at<float>(call.dsinks, 0, blockIdx.x) -= sum;
}

// Each pair of tiles holds k and v, or q and dout.
template <class T, int Dim>
struct Shared {
  using Owned = Tile<T, kOwnedRows<Dim>, Dim>[2];
  using Passing = Tile<T, kStep<Dim>, Dim>[kStages<Dim>][2];
  // The owned rows of sliced heads stay in registers, and only pass through the memory of the stages.
  static constexpr size_t kOwnedOffset = is_sliced(Dim) ? 0 : sizeof(Passing);
  static constexpr size_t kBytes = std::max(sizeof(Passing), kOwnedOffset + sizeof(Owned));

  Passing passing;

  __device__ Owned& owned() { return *reinterpret_cast<Owned*>(reinterpret_cast<std::byte*>(this) + kOwnedOffset); }

  // A passing query's facts lie in the padding of its row.
  __device__ QueryFacts& facts(int stage, int row) {
    static_assert(sizeof(QueryFacts) == kPack * sizeof(T) && kBytes <= 99 * 1024);
    return *reinterpret_cast<QueryFacts*>(&passing[stage][0].values[row][Dim]);
  }
};

// The warp's fragments of the owned tiles, of which the first `Held` stay in registers.
template <class T, int Dim, int Held>
struct OwnedFragments {
  static constexpr int kRoom = std::max(Held, 1);
  Left held[kRoom][kSliceParts<Dim>] = {};

  __device__ static Left read(int tile, int d) {
    return shared_as<Shared<T, Dim>>().owned()[tile].left(warp_row<Dim>(), warp_col<Dim>(d));
  }
  __device__ void take() {
#pragma unroll
    for (int d = 0; d < kSliceParts<Dim>; ++d) {
      for (int tile = 0; tile < Held; ++tile) held[tile][d] = read(tile, d);
    }
  }
  __device__ Left operator()(int tile, int d) const { return tile < Held ? held[tile % kRoom][d] : read(tile, d); }
};

template <class T, int Rows, int Dim>
__device__ void fetch_pair(Tile<T, Rows, Dim> (&tiles)[2], const Tensor& first, const Tensor& second, int row, int head,
                           int dim) {
  const int rows = static_cast<int>(first.rows) - row;
  tiles[0].template fetch<flash_threads(Dim)>(at<T>(first, row, head * dim), first.stride, rows, dim);
  tiles[1].template fetch<flash_threads(Dim)>(at<T>(second, row, head * dim), second.stride, rows, dim);
}

// sums += weights * tile.
template <class T, int Dim>
__device__ void add_weighted_rows(Sums (&sums)[kSliceParts<Dim>], const Sums (&weights)[kStepParts<Dim>],
                                  const Tile<T, kStep<Dim>, Dim>& tile) {
#pragma unroll
  for (int n = 0; n < kStepParts<Dim>; ++n) {
    const Left left = weights[n].template rounded<T>();
#pragma unroll
    for (int d = 0; d < kSliceParts<Dim>; ++d) {
      multiply_add<T>(sums[d], left, tile.right_transposed(n * kFragment, warp_col<Dim>(d)));
    }
  }
}

// The warp's owned rows times the passing ones: scores from the first tiles, and the gradients of the
// probabilities, if `Both`, from the second. owned(tile, d) gives a fragment.
template <bool Both, class T, int Dim, class Owned>
__device__ void multiply_pairs(Sums (&scores)[kStepParts<Dim>], Sums (&dprobabilities)[kStepParts<Dim>],
                               const Owned& owned, const Tile<T, kStep<Dim>, Dim> (&passing)[2]) {
#pragma unroll
  for (int d = 0; d < kSliceParts<Dim>; ++d) {
    const Left first = owned(0, d);
    const Left second = Both ? owned(1, d) : Left{};
#pragma unroll
    for (int n = 0; n < kStepParts<Dim>; ++n) {
      multiply_add<T>(scores[n], first, passing[0].right(n * kFragment, warp_col<Dim>(d)));
      if (Both) multiply_add<T>(dprobabilities[n], second, passing[1].right(n * kFragment, warp_col<Dim>(d)));
    }
  }
  if constexpr (is_sliced(Dim)) add_up_slices<kSlices<Dim>>(scores[0], dprobabilities[0]);
}

template <class T, int Dim>
__device__ void write_gradient(const Tensor& target, int row, int head, int dim, const Sums (&sums)[kSliceParts<Dim>],
                               float factor, Tile<T, kOwnedRows<Dim>, Dim>& passage) {
#pragma unroll
  for (int d = 0; d < kSliceParts<Dim>; ++d) passage.put(warp_row<Dim>(), warp_col<Dim>(d), sums[d], factor);
  __syncthreads();
  passage.template write_to<flash_threads(Dim)>(at<T>(target, row, head * dim), target.stride, target.rows - row, dim);
}

// How many steps of queries, from `key` on, see a key of its tile.
template <int Dim>
__device__ int count_query_steps(const QueryFacts* facts, int tokens, int key) {
  for (int steps = 0;; steps += flash_threads(Dim)) {
    const int token = key + (steps + static_cast<int>(threadIdx.x)) * kStep<Dim>;
    const int found = __syncthreads_count(token < tokens && facts[token].first_key < key + kOwnedRows<Dim>);
    if (found < flash_threads(Dim)) return steps + found;
  }
}

template <class T, int Dim, bool MakesDk, bool MakesDv>
__device__ void key_gradients(const kernel::AttentionBackward& call, const Heads& heads, const QueryFacts* facts,
                              int key, int key_head) {
  auto& shared = shared_as<Shared<T, Dim>>();
  const kernel::AttentionInputs& in = call.forward.in;
  const int tokens = static_cast<int>(in.q.rows);
  fetch_pair(shared.owned(), in.k, in.v, key, key_head, heads.dim);
  const int head_steps = count_query_steps<Dim>(facts, tokens, key);
  OwnedFragments<T, Dim, is_sliced(Dim) ? 2 : 0> owned;
  Sums dk[kSliceParts<Dim>];
  Sums dv[kSliceParts<Dim>];
  pipeline_after<kStages<Dim>, is_sliced(Dim)>(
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
        const int warp_key = key + warp_row<Dim>();
        if (token + kStep<Dim> <= warp_key || shared.facts(stage, 0).first_key >= warp_key + kFragment) return;
        Sums scores[kStepParts<Dim>];
        Sums gradients[kStepParts<Dim>];
        multiply_pairs<MakesDk>(scores, gradients, owned, shared.passing[stage]);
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
      },
      [&] { owned.take(); });
  if (MakesDk) write_gradient(call.dk, key, key_head, heads.dim, dk, in.scale, shared.owned()[0]);
  if (MakesDv) write_gradient(call.dv, key, key_head, heads.dim, dv, 1, shared.owned()[1]);
}

template <class T, int Dim>
__device__ void query_gradients(const kernel::AttentionBackward& call, const Heads& heads, const QueryFacts* facts,
                                int token, int head) {
  auto& shared = shared_as<Shared<T, Dim>>();
  const kernel::AttentionInputs& in = call.forward.in;
  const int last = min(token + kOwnedRows<Dim>, static_cast<int>(in.q.rows)) - 1;
  fetch_pair(shared.owned(), in.q, call.dout, token, head, heads.dim);
  facts += head * in.q.rows;
  const auto token_of = [&](int row) { return min(token + warp_row<Dim>() + row, last); };
  const int first = facts[token].first_key;
  const QueryFacts queries[2] = {facts[token_of(Sums::row_of_half(0))], facts[token_of(Sums::row_of_half(1))]};
  const WarpRanges ranges([&](int row) { return KeyRange{facts[token_of(row)].first_key, token_of(row)}; });
  OwnedFragments<T, Dim, is_wide(Dim) && !is_sliced(Dim) ? 1 : 2> owned;
  Sums dq[kSliceParts<Dim>];
  pipeline_after<kStages<Dim>, is_sliced(Dim)>(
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
      [&] { owned.take(); });
  write_gradient(call.dq, token, head, heads.dim, dq, in.scale, shared.owned()[0]);
}

// The blocks with the most work come first: early keys, then late queries.
template <class T, int Dim>
__global__ void __launch_bounds__(flash_threads(Dim), is_sliced(Dim) ? 1 : 2)
    flash_backward_kernel(kernel::AttentionBackward call, Heads heads, const QueryFacts* facts, unsigned key_blocks) {
  begin_kernel();
  if (blockIdx.x < key_blocks) {
    const unsigned block = blockIdx.x / kKeyPasses<Dim>;
    const int key = block / heads.keys * kOwnedRows<Dim>;
    if constexpr (kKeyPasses<Dim> == 2) {
      blockIdx.x % 2 == 0 ? key_gradients<T, Dim, true, false>(call, heads, facts, key, block % heads.keys)
                          : key_gradients<T, Dim, false, true>(call, heads, facts, key, block % heads.keys);
    } else {
      key_gradients<T, Dim, true, true>(call, heads, facts, key, block % heads.keys);
    }
  } else {
    const unsigned block = gridDim.x - 1 - blockIdx.x;
    query_gradients<T, Dim>(call, heads, facts, block / heads.queries * kOwnedRows<Dim>, block % heads.queries);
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
  if (call.dsinks) launch(context, sink_gradient_kernel, {blocks(heads.queries), kFactsThreads}, call, facts);
  if (!tuned) return attend_plainly(context, call, facts);
  if (context.gpu.hopper) return attend_on_hopper(context, call, facts, counter);

  with_head_size(in, [&]<class T>(T, auto dim) {
    const int64_t tiles = ceil_div<int64_t>(in.q.rows, kOwnedRows<dim()>);
    const int64_t key_blocks = tiles * heads.keys * kKeyPasses<dim()>;
    launch(context, flash_backward_kernel<T, dim()>,
           {blocks(key_blocks + tiles * heads.queries), flash_threads(dim()), Shared<T, dim()>::kBytes}, call, heads,
           facts, static_cast<unsigned>(key_blocks));
  });
}

}  // namespace ferrule::cuda
