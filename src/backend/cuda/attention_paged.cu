#include "backend/cuda/paged.cuh"

namespace ferrule::cuda {
namespace {

template <class T, int N>
__global__ void store_keys_kernel(kernel::PagedAttention call) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.in;
  for_each_pack<N>(in.k, [&](int64_t token, int64_t col) {
    const int64_t row = cache_row(call, sequence_of(call, token), int_at(in.positions, token));
    store<T>(call.cache, row, col, load<T, N>(in.k, token, col));
    store<T>(call.cache, row, in.k.cols + col, load<T, N>(in.v, token, col));
  });
}

// Blocks along x are the heads of each sequence, and along y its tiles of queries, the last first.
template <class T, int Dim>
__global__ void __launch_bounds__(kFlashThreads, 3) prefill_kernel(kernel::PagedAttention call, Heads heads) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.in;
  const int head = blockIdx.x % heads.queries;
  const int sequence = blockIdx.x / heads.queries;
  const int token = int_at(call.offsets, sequence) + (gridDim.y - 1 - blockIdx.y) * kFlashTile;
  const int rows = min(int_at(call.offsets, sequence + 1) - token, kFlashTile);
  if (rows <= 0) return;
  const int position = int_at(in.positions, token);
  const int last = position + rows - 1;
  const WarpRanges ranges([&](int row) { return range_at(in, min(position + warp_index() * kFragment + row, last)); });
  FlashState<T, Dim> state;
  attend_tile(
      state, in, call.out, token, rows, head, {block_start(range_at(in, position).first), last}, ranges,
      [&](KeyStage<T, Dim>& stage, int key) { fetch_block(stage, call, sequence, head / heads.group, key, last); });
}

}  // namespace

void enqueue(Context& context, const kernel::PagedAttention& call) {
  const bool tuned = fits_tensor_cores(call.in, call.cache, call.out);
  if (tuned && call.max_queries == 1) return enqueue_decode(context, call);
  with_packs(call.cache.dtype, tuned, [&]<class T>(T, auto width) {
    launch(context, store_keys_kernel<T, width()>, pack_grid(call.in.k, width), call);
  });
  if (!tuned) return attend_plainly(context, call);
  const Heads heads(call.in);
  const dim3 grid = blocks(sequences_of(call) * heads.queries, ceil_div<int64_t>(call.max_queries, kFlashTile));
  with_head_size(call.in, [&]<class T>(T, auto dim) {
    launch(context, prefill_kernel<T, dim()>, {grid, kFlashThreads, 2 * sizeof(KeyStage<T, dim()>)}, call, heads);
  });
}

}  // namespace ferrule::cuda
