#include "backend/cuda/attention/paged.cuh"
#include "backend/cuda/attention/rope.cuh"

// One kernel attends over each split of a sequence's keys. A second merges the splits of those that have several.
//
// Together they can absorb the NormRope that makes their queries and keys. It may work in place, and all splits read
// its input, so where there are several, the first kernel keeps its results to itself and the second writes them out.
namespace ferrule::cuda {
namespace {

// Keys are split until there are about this many blocks, and so that no long sequence keeps the others waiting.
constexpr int64_t kDecodeBlocks = 256;
constexpr int kLongSplitTiles = 16;
constexpr int kDecodeWarps = kFlashThreads / kWarp;
constexpr int kHeadLanes = 8;  // threads that norm and rotate one head

struct Plan {
  Heads heads;
  Partials partials;
  int filling_splits;  // as many as fill the GPU
  bool constant_past;  // the old keys can be fetched while the new ones are still being made

  // Of a sequence with so many tiles of keys, if the partials have room for `most`.
  __host__ __device__ int splits_of(int tiles, int most) const {
    return std::min(std::min(tiles, most), std::max(filling_splits, ceil_div(tiles, int{kLongSplitTiles})));
  }
};

// The one new token of a sequence.
struct DecodeStep {
  __device__ DecodeStep(const kernel::PagedAttention& call, const Plan& plan, int sequence)
      : token(int_at(call.offsets, sequence)) {
    if (int_at(call.offsets, sequence + 1) == token) return;
    keys = range_at(call.in, int_at(call.in.positions, token));
    tiles = keys.last / kFlashTile - keys.first / kFlashTile + 1;
    splits = plan.splits_of(tiles, plan.partials.splits);
  }

  int token;
  KeyRange keys{};
  int tiles = 0;
  int splits = 0;  // none if the sequence has no new token
};

template <class T, int Dim, class Stages>
struct DecodeShared {
  union {
    Stages stages;
    float of_warps[kFragment * kDecodeWarps * Partials::floats_each(Dim)];
  };
  Tile<T, kFragment, Dim> q;
};

// The new key and value lie in the first stage of split 0. They are put into new_tiles(), and then store_new() sends
// them to the cache, where `writes` is set.
template <class T, int Dim>
__device__ KeyStage<T, Dim>& new_tiles(KeyStages<T, Dim>& stages) {
  return stages.stages[0];
}

template <class T, int Dim>
__device__ KeyStage<T, Dim>& new_tiles(CodeStages<T, Dim>& stages) {
  return stages.decoded;
}

template <class T, int Dim, class Stages>
__device__ void store_new(Stages& stages, const kernel::PagedAttention& call, const Heads& heads, int64_t new_row,
                          int key_head, bool writes) {
  const int row = new_row % kFlashTile;
  const int half = warp_index();
  const int head = half * heads.keys + key_head;
  const T* values = (half == 0 ? new_tiles(stages).k : new_tiles(stages).v).values[row];
  if constexpr (std::is_same_v<Stages, KeyStages<T, Dim>>) {
    if (const int col = lane_index() * kPack; writes && half < 2 && col < heads.dim) {
      *reinterpret_cast<uint4*>(at<T>(call.cache, new_row, head * heads.dim + col)) =
          *reinterpret_cast<const uint4*>(values + col);
    }
  } else {
    if (half < 2) {
      auto& target = stages.stages[0][half];
      quantize_head(
          values, heads.dim,
          [&](int col, int8_t code) {
            target.codes[row][col] = code;
            if (writes) codes_at(call, new_row, head)[col] = code;
          },
          [&](float scale) {
            target.scales[row] = scale;
            if (writes) *reinterpret_cast<float*>(scale_at(call, new_row, head)) = scale;
          });
    }
    __syncthreads();
  }
}

// The rows of a fragment are query heads that share a key head, so the cache is read once. Blocks along x are
// the key heads of each sequence, along y the splits, and along z further fragments of a large group.
template <class T, int Dim, class Stages>
__global__ void __launch_bounds__(kFlashThreads, 3)
    decode_kernel(kernel::PagedAttention call, kernel::NormRope rope, Plan plan) {
  auto& shared = shared_as<DecodeShared<T, Dim, Stages>>();
  const kernel::AttentionInputs& in = call.in;
  const Heads& heads = plan.heads;
  release_successor();
  if (!plan.constant_past) wait_for_predecessor();
  const int key_head = blockIdx.x % heads.keys;
  const int sequence = blockIdx.x / heads.keys;
  const int split = blockIdx.y;
  const DecodeStep step(call, plan, sequence);
  if (split >= step.splits) return wait_for_predecessor();
  const int last = step.keys.last;
  const auto key_of = [&](int turn) { return block_start(last) - (split + turn * step.splits) * kFlashTile; };

  const int64_t new_row = cache_row(call, sequence, last);
  const int first_head = key_head * heads.group + blockIdx.z * kFragment;
  const int head_count = min(heads.group - static_cast<int>(blockIdx.z) * kFragment, kFragment);
  shared.q.template fetch<kFlashThreads>(at<T>(in.q, 0), 0, 0, 0);  // zeros

  const auto put_new = [&](bool is_value, int col, const Floats<kPack>& values) {
    KeyStage<T, Dim>& tiles = new_tiles(shared.stages);
    store(&(is_value ? tiles.v : tiles.k).values[last % kFlashTile][col], values);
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
        if (step.splits == 1) share.write(share.template in<T>(rope.out), low, out);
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
    if (split == 0) store_new<T, Dim>(shared.stages, call, heads, new_row, key_head, blockIdx.z == 0);
  };

  const WarpRanges ranges([&](int) { return step.keys; });
  const int warp_row = warp_index() * kFragment;
  FlashState<T, Dim> state;
  pipeline<2>((step.tiles - 1 - split) / step.splits + 1,
              [&](int turn, int stage) {
                fetch_block(shared.stages, stage, call, heads, sequence, key_head, key_of(turn), last - 1);
              },
              [&](int turn, int stage) {
                state.template fold<kFragment>(shared.stages.open(stage), warp_row, key_of(turn) + warp_row, ranges,
                                               in.scale);
              },
              [&] {
                wait_for_predecessor();
                take_inputs();
                state.take_queries(shared.q, 0);
              });
  state.finish();

  const Partials of_warps{shared.of_warps, Dim, kDecodeWarps};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (Sums::row_of_half(half) < head_count) of_warps.put(Sums::row_of_half(half), warp_index(), state, half);
  }
  __syncthreads();
  const int col = threadIdx.x % Dim;
#pragma unroll 2
  for (int row = threadIdx.x / Dim; row < head_count && col < heads.dim; row += kFlashThreads / Dim) {
    const Partials::Merged merged = of_warps.merged(row, col, kDecodeWarps);
    if (step.splits == 1) {
      *at<T>(call.out, step.token, (first_head + row) * heads.dim + col) = static_cast<T>(merged.out);
    } else {
      float* partial = plan.partials.of(step.token * heads.queries + first_head + row, split);
      partial[col] = merged.out;
      if (col == 0) partial[heads.dim] = merged.log2_sum_exp;
    }
  }
}

// A block for each head of each sequence, and a thread for each element. Its last warp is for the rotation.
template <class T>
__global__ void merge_splits_kernel(kernel::PagedAttention call, kernel::NormRope rope, Plan plan) {
  const Heads& heads = plan.heads;
  release_successor();
  if (!plan.constant_past) wait_for_predecessor();
  const int head = blockIdx.x % heads.queries;
  const DecodeStep step(call, plan, blockIdx.x / heads.queries);
  wait_for_predecessor();
  if (step.splits <= 1) return;
  if (rope.qk.data != nullptr && threadIdx.x >= blockDim.x - kWarp) {
    // The first query head of each group also sees to the key.
    const int own = lane_index() / kHeadLanes;
    const bool present = own == 0 || (own == 1 && head % heads.group == 0);
    norm_rope<T>(rope, HeadShare<kPack>(step.token, own == 0 ? head : heads.queries + head / heads.group, heads.dim / 2,
                                        kHeadLanes, present));
  }
  if (threadIdx.x >= heads.dim) return;
  *at<T>(call.out, step.token, head * heads.dim + threadIdx.x) =
      static_cast<T>(plan.partials.merged(step.token * heads.queries + head, threadIdx.x, step.splits).out);
}

// `rope` may be absent.
void decode(Context& context, const kernel::PagedAttention& call, const kernel::NormRope& rope) {
  const Heads heads(call.in);
  const int64_t sequences = sequences_of(call);
  Plan plan{.heads = heads,
            .filling_splits = ceil_div<int>(kDecodeBlocks, sequences * heads.keys),
            .constant_past = context.is_constant(call.offsets) && context.is_constant(call.in.positions) &&
                             context.is_constant(call.block_table) && context.writers_of(call.cache) == 1};
  const int splits = plan.splits_of(ceil_div<int>(call.max_context, kFlashTile), most_splits(call));
  plan.partials = partials_in_scratch(context, call, splits);
  with_stages(call, [&]<class T, class Stages>(T, auto dim, std::type_identity<Stages>) {
    const dim3 grid = blocks(sequences * heads.keys, splits, ceil_div(heads.group, kFragment));
    launch(context, decode_kernel<T, dim(), Stages>, {grid, kFlashThreads, sizeof(DecodeShared<T, dim(), Stages>)},
           call, rope, plan);
    if (splits == 1) return;
    launch(context, merge_splits_kernel<T>, {blocks(sequences * heads.queries), dim() + kWarp}, call, rope, plan);
  });
}

}  // namespace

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
