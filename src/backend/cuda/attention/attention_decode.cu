#include "backend/cuda/attention/paged.cuh"
#include "backend/cuda/attention/rope.cuh"

// One kernel attends over each split of a sequence's keys. A second merges the splits of those that have several.
//
// Together they can absorb the NormRope that makes their inputs. It may work in place, and all splits read
// its input, so where there are several, the first kernel keeps its results to itself and the second writes them out.
namespace ferrule::cuda {
namespace {

// Keys are split until there are about this many blocks, and so that no long sequence keeps the others waiting.
constexpr int64_t kDecodeBlocks = 256;
constexpr int kLongSplitTiles = 16;
// The more blocks there are, the longer one may take: a tile for every so many of them.
constexpr int kBlocksPerSplitTile = 64;
// A window of at most so many tiles is done sooner by one block than by several and a merge.
constexpr int kShortWindowTiles = 3;
constexpr int kDecodeWarps = kFlashThreads / kWarp;

// False too where there is no NormRope to absorb.
__host__ __device__ bool has_keys(const kernel::NormRope& rope) {
  return rope.qk.cols > rope.query_heads * rope.head_dim();
}

// Threads that norm and rotate one head.
__host__ __device__ constexpr int head_lanes(int head_dim) { return std::max(head_dim / (2 * kPack), 8); }
// The merging kernel's threads for that: enough for a query, a key and a value.
__host__ __device__ constexpr int rope_threads(int head_dim) { return round_up(3 * head_lanes(head_dim), int{kWarp}); }

// A block norms and rotates `count` query heads from `first_head` on, and then perhaps their key and their value.
template <int Dim>
__device__ HeadShare<kPack> rope_share(const kernel::NormRope& rope, const Heads& heads, int token, int first_head,
                                       int count, int key_head, bool sees_to_keys, int own) {
  const int qk_heads = heads.queries + (has_keys(rope) ? heads.keys : 0);
  const bool is_key = own == count && has_keys(rope);
  const bool is_value = own == count + 1 && rope.v.data != nullptr;
  const int head = own < count ? first_head + own : (is_value ? qk_heads : heads.queries) + key_head;
  return {rope, token, head, head_lanes(Dim), own < count || (sees_to_keys && (is_key || is_value))};
}

struct Plan {
  Heads heads;
  Partials partials;
  int filling_splits;  // as many as fill the GPU
  int split_tiles;     // a longer split would keep the other sequences waiting
  int merged_heads;    // by one block
  bool constant_past;  // the old keys can be fetched while the new ones are still being made

  // Of a sequence with so many tiles of keys, if the partials have room for `most`.
  __host__ __device__ int splits_of(int tiles, int most) const {
    return std::min(std::min(tiles, most), std::max(filling_splits, ceil_div(tiles, split_tiles)));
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
  // Narrow heads have small stages, so it takes more blocks to keep memory busy.
  static constexpr int kResidentBlocks = is_wide(Dim) ? 2 : std::is_same_v<Stages, KeyStages<T, 64>> ? 5 : 3;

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
#pragma unroll
    for (int first = 0; first < Dim; first += kWarp * kPack) {
      const int col = first + lane_index() * kPack;
      if (!writes || half >= 2 || col >= heads.dim) continue;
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
__global__ void __launch_bounds__(kFlashThreads, (DecodeShared<T, Dim, Stages>::kResidentBlocks))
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

  const auto new_head = [&](bool is_value) -> T* {
    KeyStage<T, Dim>& tiles = new_tiles(shared.stages);
    return (is_value ? tiles.v : tiles.k).values[last % kKeys];
  };
  if (const int col = lane_index() * head_slices(Dim) * kPack; warp_index() < 2 && col < heads.dim) {
    const T* weight = warp_index() == 0 ? at<T>(rope.q_weight, 0) : at<T>(rope.k_weight, 0);
    if (weight != nullptr) prefetch(weight + col);
  }
  if (has_sinks(in) && threadIdx.x == 0) prefetch(at<float>(in.sinks, 0, first_head));
  const auto take_inputs = [&] {
    const int col = threadIdx.x * kPack;
    const bool holds_new = split == 0 && col < heads.dim;
    const bool copies_key = holds_new && !has_keys(rope);
    const bool copies_value = holds_new && rope.v.data == nullptr;
    const auto value = copies_value ? load<T, kPack>(in.v, step.token, key_head * heads.dim + col) : Floats<kPack>{};
    if (rope.qk.data != nullptr) {
#pragma unroll 1
      for (int first = 0; first < head_count + (rope.v.data != nullptr ? 2 : 1); first += kHeadsAtOnce) {
        const int own = first + threadIdx.x / kHeadLanes;
        const auto share = rope_share<Dim>(rope, heads, step.token, first_head, head_count, key_head, split == 0, own);
        norm_rope<T>(rope, share, [&](int pair, const Pairs<kPack>& out) {
          if (step.splits == 1) share.write(share.template in<T>(rope.out, rope.v_out), pair, out);
          share.write(own < head_count ? shared.q.values[own] : new_head(share.is_value), pair, out);
        });
      }
    } else {
      shared.q.template fetch<kFlashThreads>(at<T>(in.q, step.token, first_head * heads.dim), heads.dim, head_count,
                                             heads.dim);
      commit_fetches();
    }
    if (copies_key) store(new_head(false) + col, load<T, kPack>(in.k, step.token, key_head * heads.dim + col));
    if (copies_value) store(new_head(true) + col, value);
    await_fetches<0>();
    if (split == 0) store_new<T, Dim>(shared.stages, call, heads, new_row, key_head, blockIdx.z == 0);
  };

  const WarpRanges ranges([&](int) { return step.keys; });
  const int key_warp = warp_index() % Shared::kKeyWarps;
  const int warp_row = key_warp * kFragment;
  FlashState<T, Dim, Shared::kWarpValues> state(warp_index() / Shared::kKeyWarps);
  pipeline<2>((step.tiles - 1 - split) / step.splits + 1,
              [&](int turn, int stage) {
                fetch_block<kFlashThreads>(shared.stages, stage, call, heads, sequence, key_head, key_of(turn),
                                           {step.keys.first, last - 1});
              },
              [&](int turn, int stage) {
                state.template fold<kFragment>(shared.stages.template open<kFlashThreads>(stage), warp_row,
                                               key_of(turn) + warp_row, ranges, in.scale);
              },
              [&] {
                wait_for_predecessor();
                if (split == 0 && key_warp == 0) {
                  state.start_with_sinks(in, [&](int row) { return first_head + min(row, head_count - 1); });
                }
                take_inputs();
                state.take_queries(shared.q, 0);
              });
  state.finish();

  const Partials of_warps{shared.of_warps, Dim, Shared::kKeyWarps};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (Sums::row_of_half(half) < head_count)
      of_warps.put(Sums::row_of_half(half), key_warp, state, half, state.first_value);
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

// A block for each head or each group of heads of each sequence, and a thread for each element. Its last warps are for
// the rotation.
template <class T, int Dim>
__global__ void __launch_bounds__(Dim + rope_threads(Dim))
    merge_splits_kernel(kernel::PagedAttention call, kernel::NormRope rope, Plan plan) {
  const Heads& heads = plan.heads;
  release_successor();
  if (!plan.constant_past) wait_for_predecessor();
  const int first_head = blockIdx.x * plan.merged_heads % heads.queries;
  const DecodeStep step(call, plan, blockIdx.x * plan.merged_heads / heads.queries, stage_keys(Dim));
  wait_for_predecessor();
  if (step.splits <= 1) return;
#pragma unroll 1
  for (int head = first_head; head < first_head + plan.merged_heads; ++head) {
    if (threadIdx.x < heads.dim) {
      *at<T>(call.out, step.token, head * heads.dim + threadIdx.x) =
          static_cast<T>(plan.partials.merged(step.token * heads.queries + head, threadIdx.x, step.splits).out);
    } else if (threadIdx.x >= Dim && rope.qk.data != nullptr) {
      // The first query head of each group also sees to the key and the value.
      norm_rope<T>(rope, rope_share<Dim>(rope, heads, step.token, head, 1, head / heads.group, head % heads.group == 0,
                                         (threadIdx.x - Dim) / head_lanes(Dim)));
    }
  }
}

// `rope` may be absent.
void decode(Context& context, const kernel::PagedAttention& call, const kernel::NormRope& rope) {
  const Heads heads(call.in);
  const int64_t sequences = sequences_of(call);
  const int unsplit_blocks = static_cast<int>(sequences) * heads.keys;
  const int tiles = static_cast<int>(most_key_tiles(call, stage_keys(heads.dim), 1));
  const bool is_short = call.in.window > 0 && tiles <= kShortWindowTiles;
  const int64_t filling = ceil_div<int64_t>(kDecodeBlocks, unsplit_blocks);
  Plan plan{.heads = heads,
            .filling_splits = is_short ? 1 : static_cast<int>(std::min(filling, +kMaxSplits)),
            .split_tiles = std::max(head_slices(heads.dim) * kLongSplitTiles, unsplit_blocks / kBlocksPerSplitTile),
            .merged_heads = unsplit_blocks >= 4 * kDecodeBlocks ? heads.group : 1,
            .constant_past = context.is_constant(call.offsets) && context.is_constant(call.in.positions) &&
                             context.is_constant(call.block_table) && context.writers_of(call.cache) == 1};
  const int splits = plan.splits_of(tiles, most_splits(call, std::clamp(filling, +kMaxSplits, +kMaxLongSplits)));
  plan.partials = partials_in_scratch(context, call, splits);
  with_stages(call, [&]<class T, class Stages>(T, auto dim, std::type_identity<Stages>) {
    const dim3 grid = blocks(sequences * heads.keys, splits, ceil_div(heads.group, kFragment));
    launch(context, decode_kernel<T, dim(), Stages>, {grid, kFlashThreads, sizeof(DecodeShared<T, dim(), Stages>)},
           call, rope, plan);
    if (splits == 1) return;
    launch(context, merge_splits_kernel<T, dim()>,
           {blocks(sequences * heads.queries / plan.merged_heads), dim() + rope_threads(dim())}, call, rope, plan);
  });
}

}  // namespace

void enqueue_decode(Context& context, const kernel::PagedAttention& call) { decode(context, call, {}); }

bool enqueue_fused(Context& context, const kernel::NormRope& first, const kernel::PagedAttention& second) {
  const kernel::AttentionInputs& in = second.in;
  const Tensor& out = first.out;
  const int64_t key_cols = has_keys(first) ? in.k.cols : 0;
  const bool feeds = first.head_dim() == in.head_dim && first.query_heads == Heads(in).queries &&
                     out.cols == in.q.cols + key_cols && in.q == out.col_range(0, in.q.cols) &&
                     (!has_keys(first) || in.k == out.col_range(in.q.cols, key_cols)) &&
                     (!first.v || in.v == first.v_out);
  // What NormRope does not make is read at once, so it must lie apart from its output, or in the gaps between its rows.
  const auto is_apart = [](const Tensor& input, const Tensor& output) {
    return !overlap(input, output) || (input.data == output.address(0, output.cols) && input.stride == output.stride);
  };
  const auto is_kept = [&](const Tensor& input) {
    return !overlap(input, second.out) && !overlap(input, second.cache);
  };
  if (!feeds || second.max_queries != 1 || Heads(in).group > kFragment ||
      !fits_tensor_cores(in, second.cache, second.out) || !has_packed_halves(first) ||
      (!first.v && !is_apart(in.v, out)) ||
      (!has_keys(first) && !(is_apart(in.k, out) && is_apart(in.k, first.v_out))) ||
      !std::ranges::all_of(std::array{first.qk, first.v, first.rotation, first.q_weight, first.k_weight}, is_kept)) {
    return false;
  }
  decode(context, second, first);
  return true;
}

}  // namespace ferrule::cuda
