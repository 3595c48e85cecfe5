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
constexpr int kMostRotatedHeads = kFragment;  // by one block: a group of queries, and their key

// Threads that norm and rotate one head.
__host__ __device__ constexpr int head_lanes(int head_dim) { return is_wide(head_dim) ? 16 : 8; }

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
  __device__ DecodeStep(const kernel::PagedAttention& call, const Plan& plan, int sequence, int tile_keys)
      : token(int_at(call.offsets, sequence)) {
    if (int_at(call.offsets, sequence + 1) == token) return;
    keys = range_at(call.in, int_at(call.in.positions, token));
    tiles = keys.last / tile_keys - keys.first / tile_keys + 1;
    splits = plan.splits_of(tiles, plan.partials.splits);
  }

  int token;
  KeyRange keys{};
  int tiles = 0;
  int splits = 0;  // none if the sequence has no new token
};

template <class T, int Dim, class Stages>
struct DecodeShared {
  // Each warp takes 16 keys of a stage. Where there are more warps than that needs, they share the values' columns.
  static constexpr int kKeyWarps = stage_keys(Dim) / kFragment;
  static constexpr int kWarpValues = Dim * kKeyWarps / kDecodeWarps;

  union {
    Stages stages;
    float of_warps[kFragment * kKeyWarps * Partials::floats_each(Dim)];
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
  const int row = new_row % stage_keys(Dim);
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
__global__ void __launch_bounds__(kFlashThreads, resident_blocks(Dim))
    decode_kernel(kernel::PagedAttention call, kernel::NormRope rope, Plan plan) {
  using Shared = DecodeShared<T, Dim, Stages>;
  constexpr int kKeys = stage_keys(Dim);
  constexpr int kHeadLanes = head_lanes(Dim);
  constexpr int kHeadsAtOnce = kFlashThreads / kHeadLanes;
  auto& shared = shared_as<Shared>();
  const kernel::AttentionInputs& in = call.in;
  const Heads& heads = plan.heads;
  release_successor();
  if (!plan.constant_past) wait_for_predecessor();
  const int key_head = blockIdx.x % heads.keys;
  const int sequence = blockIdx.x / heads.keys;
  const int split = blockIdx.y;
  const DecodeStep step(call, plan, sequence, kKeys);
  if (split >= step.splits) return wait_for_predecessor();
  const int last = step.keys.last;
  const auto key_of = [&](int turn) { return (last / kKeys - split - turn * step.splits) * kKeys; };

  const int64_t new_row = cache_row(call, sequence, last);
  const int first_head = key_head * heads.group + blockIdx.z * kFragment;
  const int head_count = min(heads.group - static_cast<int>(blockIdx.z) * kFragment, kFragment);
  shared.q.template fetch<kFlashThreads>(at<T>(in.q, 0), 0, 0, 0);  // zeros

  const auto put_new = [&](bool is_value, int col, const Floats<kPack>& values) {
    KeyStage<T, Dim>& tiles = new_tiles(shared.stages);
    store(&(is_value ? tiles.v : tiles.k).values[last % kKeys][col], values);
  };
  // A group of threads for each query head, and one more for the key.
  const auto share_of = [&](int own) {
    const bool is_key = own == head_count;
    return HeadShare<kPack>(rope, step.token, is_key ? heads.queries + key_head : first_head + own, kHeadLanes,
                            own < head_count || (is_key && split == 0));
  };
  if (const int col = lane_index() * kPack; rope.q_weight.data != nullptr && warp_index() < 2 && col < heads.dim) {
    prefetch(warp_index() == 0 ? at<T>(rope.q_weight, 0, col) : at<T>(rope.k_weight, 0, col));
  }
  const auto take_inputs = [&] {
    const int col = threadIdx.x * kPack;
    const bool holds_new = split == 0 && col < heads.dim;
    const auto value = holds_new ? load<T, kPack>(in.v, step.token, key_head * heads.dim + col) : Floats<kPack>{};
    if (rope.qk.data != nullptr) {
#pragma unroll
      for (int first = 0; first < kMostRotatedHeads; first += kHeadsAtOnce) {
        if (first > head_count) break;
        const int own = first + threadIdx.x / kHeadLanes;
        const HeadShare<kPack> share = share_of(own);
        norm_rope<T>(rope, share, [&](int pair, const Pairs<kPack>& out) {
          if (step.splits == 1) share.write(share.template in<T>(rope.out), pair, out);
          share.write(own == head_count ? new_tiles(shared.stages).k.values[last % kKeys] : shared.q.values[own], pair,
                      out);
        });
      }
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
  const int key_warp = warp_index() % Shared::kKeyWarps;
  const int warp_row = key_warp * kFragment;
  const int first_value = Shared::kWarpValues < Dim ? warp_index() / Shared::kKeyWarps * Shared::kWarpValues : 0;
  FlashState<T, Dim, Shared::kWarpValues> state;
  pipeline<2>((step.tiles - 1 - split) / step.splits + 1,
              [&](int turn, int stage) {
                fetch_block(shared.stages, stage, call, heads, sequence, key_head, key_of(turn), last - 1);
              },
              [&](int turn, int stage) {
                state.template fold<kFragment>(shared.stages.open(stage), warp_row, key_of(turn) + warp_row, ranges,
                                               in.scale, first_value);
              },
              [&] {
                wait_for_predecessor();
                take_inputs();
                state.take_queries(shared.q, 0);
              });
  state.finish();

  const Partials of_warps{shared.of_warps, Dim, Shared::kKeyWarps};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (Sums::row_of_half(half) < head_count) of_warps.put(Sums::row_of_half(half), key_warp, state, half, first_value);
  }
  __syncthreads();
#pragma unroll 2
  for (unsigned index = threadIdx.x; index < head_count * Dim; index += kFlashThreads) {
    const int row = index / Dim;
    const int col = index % Dim;
    if (col >= heads.dim) continue;
    const Partials::Merged merged = of_warps.merged(row, col, Shared::kKeyWarps);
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
template <class T, int Dim>
__global__ void merge_splits_kernel(kernel::PagedAttention call, kernel::NormRope rope, Plan plan) {
  const Heads& heads = plan.heads;
  release_successor();
  if (!plan.constant_past) wait_for_predecessor();
  const int head = blockIdx.x % heads.queries;
  const DecodeStep step(call, plan, blockIdx.x / heads.queries, stage_keys(Dim));
  wait_for_predecessor();
  if (step.splits <= 1) return;
  if (rope.qk.data != nullptr && threadIdx.x >= blockDim.x - kWarp) {
    // The first query head of each group also sees to the key.
    const int own = lane_index() / head_lanes(Dim);
    const bool present = own == 0 || (own == 1 && head % heads.group == 0);
    norm_rope<T>(rope, HeadShare<kPack>(rope, step.token, own == 0 ? head : heads.queries + head / heads.group,
                                        head_lanes(Dim), present));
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
  const int splits = plan.splits_of(ceil_div<int>(call.max_context, stage_keys(heads.dim)), most_splits(call));
  plan.partials = partials_in_scratch(context, call, splits);
  with_stages(call, [&]<class T, class Stages>(T, auto dim, std::type_identity<Stages>) {
    const dim3 grid = blocks(sequences * heads.keys, splits, ceil_div(heads.group, kFragment));
    launch(context, decode_kernel<T, dim(), Stages>, {grid, kFlashThreads, sizeof(DecodeShared<T, dim(), Stages>)},
           call, rope, plan);
    if (splits == 1) return;
    launch(context, merge_splits_kernel<T, dim()>, {blocks(sequences * heads.queries), dim() + kWarp}, call, rope,
           plan);
  });
}

}  // namespace

void enqueue_decode(Context& context, const kernel::PagedAttention& call) { decode(context, call, {}); }

bool enqueue_fused(Context& context, const kernel::NormRope& first, const kernel::PagedAttention& second) {
  const kernel::AttentionInputs& in = second.in;
  const bool feeds = first.head_dim() == in.head_dim && first.query_heads == Heads(in).queries &&
                     first.out.cols == in.q.cols + in.k.cols && in.q == first.out.col_range(0, in.q.cols) &&
                     in.k == first.out.col_range(in.q.cols, in.k.cols);
  const bool v_is_beside = in.v.data == first.out.address(0, first.out.cols) && in.v.stride == first.out.stride;
  const auto is_kept = [&](const Tensor& input) {
    return !overlap(input, second.out) && !overlap(input, second.cache);
  };
  if (!feeds || second.max_queries != 1 || Heads(in).group >= kMostRotatedHeads ||
      !fits_tensor_cores(in, second.cache, second.out) || !has_packed_halves(first) ||
      (overlap(in.v, first.out) && !v_is_beside) ||
      !std::ranges::all_of(std::array{first.qk, first.rotation, first.q_weight, first.k_weight}, is_kept)) {
    return false;
  }
  decode(context, second, first);
  return true;
}

}  // namespace ferrule::cuda
