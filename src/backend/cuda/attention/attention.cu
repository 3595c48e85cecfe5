#include "backend/cuda/attention/flash.cuh"
#include "backend/cuda/hopper/attention.h"

namespace ferrule::cuda {
namespace {

// A tile of queries may span several sequences; each row's range keeps them apart. The grid thus depends on the
// number of tokens alone. Late tiles go first, since in a long sequence they have the most to do.
template <class T, int Dim>
__global__ void __launch_bounds__(flash_threads(Dim), resident_blocks(Dim))
    flash_attention_kernel(kernel::Attention call, Heads heads) {
  begin_kernel();
  const kernel::AttentionInputs& in = call.in;
  const int head = blockIdx.x % heads.queries;
  const int token = (gridDim.x - 1 - blockIdx.x) / heads.queries * kFlashTile;
  const int last = min(token + kFlashTile, static_cast<int>(in.q.rows)) - 1;
  const int warp_token = token + warp_query<Dim>();
  const int key_col = head / heads.group * heads.dim;
  const int first = first_key(in, token);
  const WarpRanges ranges([&](int row) {
    const int own = min(warp_token + row, last);
    return KeyRange{first_key(in, own), own};
  });

  auto& stages = shared_as<KeyStages<T, Dim>>();
  const int rows = last + 1 - token;
  FlashState<T, Dim> state(warp_index() % head_slices(Dim));
  state.start_with_sinks(in, [&](int) { return head; });
  attend_tile(
      state, stages, in, token, rows, head, first, (last - first) / stage_keys(Dim) + 1, ranges,
      [&](int index, int key) {
        KeyStage<T, Dim>& stage = stages.stages[index];
        stage.k.template fetch<flash_threads(Dim)>(at<T>(in.k, key, key_col), in.k.stride, last + 1 - key, heads.dim);
        stage.v.template fetch<flash_threads(Dim)>(at<T>(in.v, key, key_col), in.v.stride, last + 1 - key, heads.dim);
      });
  write_tile(state, stages, call.out, token, rows, head, heads.dim);
  for (int half = 0; half < 2; ++half) {
    const int own = warp_token + Sums::row_of_half(half);
    if (own <= last && lane_index() % 4 == 0 && state.first_value == 0)
      *at<float>(call.log_sum_exp, head, own) = state.log2_sum_exp(half) / kLog2E;
  }
}

}  // namespace

std::string slow_path(const kernel::Attention& call) {
  return fits_tensor_cores(call.in, call.out) ? "" : plain_attention_reason(call.in);
}

void enqueue(Context& context, const kernel::Attention& call) {
  if (!fits_tensor_cores(call.in, call.out)) return attend_plainly(context, call);
  if (context.gpu.hopper) return attend_on_hopper(context, call);
  const Heads heads(call.in);
  const dim3 grid = blocks(ceil_div<int64_t>(call.out.rows, kFlashTile) * heads.queries);
  with_head_size(call.in, [&]<class T>(T, auto dim) {
    launch(context, flash_attention_kernel<T, dim()>, {grid, flash_threads(dim()), sizeof(KeyStages<T, dim()>)}, call,
           heads);
  });
}

}  // namespace ferrule::cuda
