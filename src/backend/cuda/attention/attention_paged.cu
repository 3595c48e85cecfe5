#include "backend/cuda/attention/paged.cuh"
#include "backend/cuda/hopper/attention.h"

namespace ferrule::cuda {
namespace {

constexpr int kQuantizingWarps = 8;

__device__ int64_t new_row(const kernel::PagedAttention& call, int token) {
  return cache_row(call, sequence_of(call, token), int_at(call.in.positions, token));
}

template <class T, int N>
__global__ void store_keys_kernel(kernel::PagedAttention call) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.in;
  for_each_pack<N>(in.k, [&](int64_t token, int64_t col) {
    const int64_t row = new_row(call, token);
    store<T>(call.cache, row, col, load<T, N>(in.k, token, col));
    store<T>(call.cache, row, in.k.cols + col, load<T, N>(in.v, token, col));
  });
}

// A block for each token, whose warps share its heads.
template <class T>
__global__ void store_codes_kernel(kernel::PagedAttention call, Heads heads) {
  begin_kernel();
  const int64_t row = new_row(call, blockIdx.x);
  for (int head = warp_index(); head < 2 * heads.keys; head += kQuantizingWarps) {
    const T* values = head < heads.keys ? at<T>(call.in.k, blockIdx.x, head * heads.dim)
                                        : at<T>(call.in.v, blockIdx.x, (head - heads.keys) * heads.dim);
    quantize_head(
        values, heads.dim, [&](int col, int8_t code) { codes_at(call, row, head)[col] = code; },
        [&](float scale) { memcpy(scale_at(call, row, head), &scale, sizeof(scale)); });
  }
}

void store_new_keys(Context& context, const kernel::PagedAttention& call, bool is_packed) {
  with_packs(call.in.k.dtype, is_packed, [&]<class T>(T, auto width) {
    if (is_quantized(call.cache)) {
      launch(context, store_codes_kernel<T>, {blocks(call.in.k.rows), kQuantizingWarps * kWarp}, call, Heads(call.in));
    } else {
      launch(context, store_keys_kernel<T, width()>, pack_grid(call.in.k, width), call);
    }
  });
}

// Blocks along x are the heads of each sequence, along y its tiles of queries, the last first, and along z the splits.
template <class T, int Dim, class Stages>
__global__ void __launch_bounds__(flash_threads(Dim), resident_blocks(Dim))
    prefill_kernel(kernel::PagedAttention call, Heads heads, Partials partials) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.in;
  const int head = blockIdx.x % heads.queries;
  const int sequence = blockIdx.x / heads.queries;
  const int token = int_at(call.offsets, sequence) + (gridDim.y - 1 - blockIdx.y) * kFlashTile;
  const int rows = min(int_at(call.offsets, sequence + 1) - token, kFlashTile);
  if (rows <= 0) return;
  const int position = int_at(in.positions, token);
  const int last = position + rows - 1;
  const WarpRanges ranges([&](int row) { return range_at(in, min(position + warp_query<Dim>() + row, last)); });
  constexpr int kKeys = stage_keys(Dim);
  const int first = block_start(range_at(in, position).first);
  const auto own = KeyTiles{first, (last - first) / kKeys + 1}.share<kKeys>(blockIdx.z, gridDim.z);
  auto& stages = shared_as<Stages>();
  FlashState<T, Dim> state(warp_index() % head_slices(Dim));
  if (blockIdx.z == 0) state.start_with_sinks(in, [&](int) { return head; });
  attend_tile(state, stages, in, token, rows, head, own.key, own.tiles, ranges, [&](int stage, int key) {
    fetch_block<flash_threads(Dim)>(stages, stage, call, heads, sequence, head / heads.group, key, {0, last});
  });
  if (partials.splits == 1) return write_tile(state, stages, call.out, token, rows, head, heads.dim);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = warp_query<Dim>() + Sums::row_of_half(half);
    if (row < rows) partials.put((token + row) * heads.queries + head, blockIdx.z, state, half, state.first_value);
  }
}

template <class T>
__global__ void merge_kernel(Tensor out, Partials partials) {
  begin_kernel();
  for_each_pack<1>(out, [&](int token, int col) {
    const int index = token * static_cast<int>(out.cols) + col;
    *at<T>(out, token, col) =
        static_cast<T>(partials.merged(index / partials.dim, index % partials.dim, partials.splits).out);
  });
}

void prefill(Context& context, const kernel::PagedAttention& call) {
  const Heads heads(call.in);
  const int64_t query_tiles = ceil_div<int64_t>(call.max_queries, kFlashTile);
  const int64_t filled_tiles =
      std::min(sequences_of(call) * query_tiles, ceil_div<int64_t>(call.out.rows, kFlashTile) + sequences_of(call) - 1);
  const int64_t splits =
      quickest_splits(call, filled_tiles * heads.queries, resident_blocks(heads.dim) * context.gpu.multiprocessors,
                      most_key_tiles(call, stage_keys(heads.dim), kFlashTile));
  const Partials partials = partials_in_scratch(context, call, splits);
  with_stages(call, [&]<class T, class Stages>(T, auto dim, std::type_identity<Stages>) {
    launch(context, prefill_kernel<T, dim(), Stages>,
           {blocks(sequences_of(call) * heads.queries, query_tiles, splits), flash_threads(dim()),
            kFlashSharedBytes<T, dim(), Stages>},
           call, heads, partials);
  });
  merge_splits(context, call, partials);
}

}  // namespace

void merge_splits(Context& context, const kernel::PagedAttention& call, const Partials& partials) {
  if (partials.splits == 1) return;
  with_half(call.out.dtype,
            [&]<class T>(T) { launch(context, merge_kernel<T>, pack_grid(call.out, 1), call.out, partials); });
}

// A bound on the partial results that only grows with the sizes.
size_t scratch_bytes(const kernel::PagedAttention& call) {
  return std::min(kMaxLongSplits * bytes_per_split(call), kProductScratchBytes);
}

std::string slow_path(const kernel::PagedAttention& call) {
  return fits_tensor_cores(call.in, call.cache, call.out) ? "" : plain_attention_reason(call.in);
}

void enqueue(Context& context, const kernel::PagedAttention& call) {
  const bool tuned = fits_tensor_cores(call.in, call.cache, call.out);
  if (tuned && call.max_queries == 1) return enqueue_decode(context, call);
  store_new_keys(context, call, tuned);
  if (!tuned) return attend_plainly(context, call);
  context.gpu.hopper ? attend_on_hopper(context, call) : prefill(context, call);
}

}  // namespace ferrule::cuda
