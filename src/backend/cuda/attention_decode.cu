#include "backend/cuda/paged.cuh"
#include "backend/cuda/rope.cuh"

// One kernel attends over each split of a sequence's keys, and a second merges the splits.
//
// Together they can absorb the NormRope that makes their queries and keys. It may work in place, and all splits read
// its input, so the first kernel keeps its results in shared memory and the second writes them out.
namespace ferrule::cuda {
namespace {

// Keys are split until there are about this many blocks.
constexpr int64_t kDecodeBlocks = 256;
constexpr int64_t kMaxSplits = 32;
constexpr int kDecodeWarps = kFlashThreads / kWarp;
constexpr int kHeadLanes = 8;  // threads that norm and rotate one head

// Each warp of each split leaves a result over its own keys: a head's output, then its log2 of the divisor.
struct Partials {
  float* data;
  int splits;

  __host__ __device__ static int floats_each(int dim) { return dim + 2; }  // even, for 8-byte stores
  __device__ float* of(const Heads& heads, int sequence, int head, int part) const {
    return data + ((int64_t{sequence} * heads.queries + head) * splits * kDecodeWarps + part) * floats_each(heads.dim);
  }
};

// The one new token of a sequence.
struct DecodeStep {
  __device__ DecodeStep(const kernel::PagedAttention& call, int sequence) : token(int_at(call.offsets, sequence)) {
    if (int_at(call.offsets, sequence + 1) == token) return;
    keys = range_at(call.in, int_at(call.in.positions, token));
    tiles = keys.last / kFlashTile - keys.first / kFlashTile + 1;
  }

  int token;
  KeyRange keys{};
  int tiles = 0;  // none if the sequence has no new token
};

template <class T, int Dim>
struct DecodeShared {
  KeyStage<T, Dim> stages[2];
  Tile<T, kFragment, Dim> q;
};

// The rows of a fragment are query heads that share a key head, so the cache is read once. Blocks along x are
// the key heads of each sequence, along y the splits, and along z further fragments of a large group.
template <class T, int Dim>
__global__ void __launch_bounds__(kFlashThreads) decode_kernel(kernel::PagedAttention call, kernel::NormRope rope,
                                                               Heads heads, Partials partials, bool constant_past) {
  auto& shared = shared_as<DecodeShared<T, Dim>>();
  const kernel::AttentionInputs& in = call.in;
  release_successor();
  if (!constant_past) wait_for_predecessor();
  const int key_head = blockIdx.x % heads.keys;
  const int sequence = blockIdx.x / heads.keys;
  const int split = blockIdx.y;
  const DecodeStep step(call, sequence);
  if (split >= step.tiles) return wait_for_predecessor();
  const int last = step.keys.last;
  const auto key_of = [&](int turn) { return block_start(last) - (split + turn * partials.splits) * kFlashTile; };

  const int64_t new_row = cache_row(call, sequence, last);
  const int first_head = key_head * heads.group + blockIdx.z * kFragment;
  const int head_count = min(heads.group - static_cast<int>(blockIdx.z) * kFragment, kFragment);
  shared.q.template fetch<kFlashThreads>(at<T>(in.q, 0), 0, 0, 0);  // zeros

  // The new key and value lie in split 0's first tile. They go there, and into the cache.
  const auto put_new = [&](bool is_value, int col, const Floats<kPack>& values) {
    store(&(is_value ? shared.stages[0].v : shared.stages[0].k).values[last % kFlashTile][col], values);
    if (blockIdx.z == 0) store<T>(call.cache, new_row, (is_value ? in.k.cols : 0) + key_head * heads.dim + col, values);
  };
  // A group of threads for each query head, and one more for the key.
  const int own = threadIdx.x / kHeadLanes;
  const bool is_key = own == head_count;
  const HeadShare<kPack> share(step.token, is_key ? heads.queries + key_head : first_head + own, heads.dim / 2,
                               kHeadLanes, own < head_count || (is_key && split == 0));
  if (rope.q_weight.data != nullptr && share.first < share.end) prefetch(norm_weight<T>(rope, share) + 2 * share.first);
  const auto take_inputs = [&] {
    const int col = threadIdx.x * kPack;
    const bool holds_new = split == 0 && col < heads.dim;
    const auto value = holds_new ? load<T, kPack>(in.v, step.token, key_head * heads.dim + col) : Floats<kPack>{};
    if (rope.qk.data != nullptr) {
      norm_rope<T>(rope, share, [&](int low, const Pairs<kPack>& out) {
        if (!is_key) return share.write(shared.q.values[own], low, out);
        put_new(false, low, out.low);
        put_new(false, share.half + low, out.high);
      });
    } else {
      shared.q.template fetch<kFlashThreads>(at<T>(in.q, step.token, first_head * heads.dim), heads.dim, head_count,
                                             heads.dim);
      commit_fetches();
      if (holds_new) put_new(false, col, load<T, kPack>(in.k, step.token, key_head * heads.dim + col));
    }
    if (holds_new) put_new(true, col, value);
    await_fetches<0>();
  };

  const WarpRanges ranges([&](int) { return step.keys; });
  const int warp_row = warp_index() * kFragment;
  FlashState<T, Dim> state;
  pipeline<2>(
      (step.tiles - 1 - split) / partials.splits + 1,
      [&](int turn, int stage) { fetch_block(shared.stages[stage], call, sequence, key_head, key_of(turn), last - 1); },
      [&](int turn, int stage) {
        state.template fold<kFragment>(shared.stages[stage], warp_row, key_of(turn) + warp_row, ranges, in.scale);
      },
      [&] {
        wait_for_predecessor();
        take_inputs();
        state.take_queries(shared.q, 0);
      });
  state.finish();

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (Sums::row_of_half(half) >= head_count) continue;
    float* partial =
        partials.of(heads, sequence, first_head + Sums::row_of_half(half), split * kDecodeWarps + warp_index());
    if (lane_index() % 4 == 0) partial[heads.dim] = state.log2_sum_exp(half);
#pragma unroll
    for (int d = 0; d < Dim / kFragment; ++d) {
      for (int i = 2 * half; i < Sums::kCount; i += 4) {
        const int own_col = d * kFragment + Sums::col(i);
        if (own_col < heads.dim) store(partial + own_col, Floats<2>{state.out[d][i], state.out[d][i + 1]});
      }
    }
  }
}

// A block for each head of each sequence, and a thread for each element. Its last warp is for the rotation.
template <class T>
__global__ void merge_splits_kernel(kernel::PagedAttention call, kernel::NormRope rope, Heads heads, Partials partials,
                                    bool constant_past) {
  release_successor();
  if (!constant_past) wait_for_predecessor();
  const int head = blockIdx.x % heads.queries;
  const int sequence = blockIdx.x / heads.queries;
  const DecodeStep step(call, sequence);
  wait_for_predecessor();
  if (step.tiles == 0) return;
  if (rope.qk.data != nullptr && threadIdx.x >= blockDim.x - kWarp) {
    // The first query head of each group also sees to the key.
    const int own = lane_index() / kHeadLanes;
    const bool present = own == 0 || (own == 1 && head % heads.group == 0);
    norm_rope<T>(rope, HeadShare<kPack>(step.token, own == 0 ? head : heads.queries + head / heads.group, heads.dim / 2,
                                        kHeadLanes, present));
  }
  if (threadIdx.x >= heads.dim) return;
  float largest = -FLT_MAX;
  float divisor = 0;
  float out = 0;
#pragma unroll 4
  for (int split = 0; split < min(step.tiles, partials.splits); ++split) {
    for (int warp = 0; warp < kDecodeWarps; ++warp) {
      const float* partial = partials.of(heads, sequence, head, split * kDecodeWarps + warp);
      const float next = fmaxf(largest, partial[heads.dim]);
      const float fade = quick_exp2(largest - next);
      const float weight = quick_exp2(partial[heads.dim] - next);
      out = out * fade + weight * partial[threadIdx.x];
      divisor = divisor * fade + weight;
      largest = next;
    }
  }
  *at<T>(call.out, step.token, head * heads.dim + threadIdx.x) = static_cast<T>(out / divisor);
}

// `rope` may be absent.
void decode(Context& context, const kernel::PagedAttention& call, const kernel::NormRope& rope) {
  const Heads heads(call.in);
  const int64_t sequences = sequences_of(call);
  const int64_t splits = std::min(
      {ceil_div(kDecodeBlocks, sequences * heads.keys), kMaxSplits, ceil_div<int64_t>(call.max_context, kFlashTile)});
  const Partials partials{reinterpret_cast<float*>(context.scratch.data()), static_cast<int>(splits)};
  // Then the old keys can be fetched while the new ones are still being made.
  const bool constant_past = context.is_constant(call.offsets) && context.is_constant(call.in.positions) &&
                             context.is_constant(call.block_table) && context.writers_of(call.cache) == 1;
  with_head_size(call.in, [&]<class T>(T, auto dim) {
    const dim3 grid = blocks(sequences * heads.keys, splits, ceil_div(heads.group, kFragment));
    launch(context, decode_kernel<T, dim()>, {grid, kFlashThreads, sizeof(DecodeShared<T, dim()>)}, call, rope, heads,
           partials, constant_past);
    launch(context, merge_splits_kernel<T>, {blocks(sequences * heads.queries), dim() + kWarp}, call, rope, heads,
           partials, constant_past);
  });
}

}  // namespace

// Enough for decode() even if the call is not one, and a bound on its splits that only grows with the sizes.
size_t scratch_bytes(const kernel::PagedAttention& call) {
  const int64_t sequences = sequences_of(call);
  const int64_t splits = std::min(sequences * kMaxSplits, sequences + kDecodeBlocks);
  const Heads heads(call.in);
  return splits * kDecodeWarps * heads.queries * Partials::floats_each(heads.dim) * sizeof(float);
}

void enqueue_decode(Context& context, const kernel::PagedAttention& call) { decode(context, call, {}); }

bool enqueue_fused(Context& context, const kernel::NormRope& first, const kernel::PagedAttention& second) {
  const kernel::AttentionInputs& in = second.in;
  const bool feeds = first.rotation.cols == in.head_dim && first.query_heads == Heads(in).queries &&
                     first.out.cols == in.q.cols + in.k.cols && in.q == first.out.col_range(0, in.q.cols) &&
                     in.k == first.out.col_range(in.q.cols, in.k.cols);
  const bool v_is_beside = in.v.data == first.out.address(0, first.out.cols) && in.v.stride == first.out.stride;
  const auto is_kept = [&](const Tensor& input) {
    return !overlap(input, second.out) && !overlap(input, second.cache);
  };
  if (!feeds || second.max_queries != 1 || Heads(in).group >= kFlashThreads / kHeadLanes ||
      !fits_tensor_cores(in, second.cache, second.out) || !has_packed_halves(first) ||
      (overlap(in.v, first.out) && !v_is_beside) ||
      !std::ranges::all_of(std::array{first.qk, first.rotation, first.q_weight, first.k_weight}, is_kept)) {
    return false;
  }
  decode(context, second, first);
  return true;
}

}  // namespace ferrule::cuda
