#include "backend/cuda/logits.cuh"

namespace ferrule::cuda {
namespace {

template <class T, int N, bool Capped>
__global__ void __launch_bounds__(kMaxLogitThreads) token_log_probs_kernel(kernel::TokenLogProbs call) {
  begin_kernel();
  const int64_t row = blockIdx.x;
  const int cols = static_cast<int>(call.logits.cols);
  const int step = blockDim.x * N;
  T* logits = at<T>(call.logits, row);
  const int target = int_at(call.targets, row);
  const bool wants_gradient = call.weights.data != nullptr;
  if (target < 0) {
    if (threadIdx.x == 0) *at<float>(call.log_probs, 0, row) = 0;
    for (int col = threadIdx.x * N; wants_gradient && col < cols; col += step) store(logits + col, Floats<N>{});
    return;
  }

  const float cap = Capped ? call.soft_cap : 0;
  const float chosen = soft_capped(load<1>(logits + target), cap)[0];
  Divisor<T> divisor;
  int col = threadIdx.x * N;
#pragma unroll 4
  for (; col < cols; col += step) divisor.add(soft_capped(load<N>(logits + col), cap));
  divisor = divisor.of_block();
  if (threadIdx.x == 0) *at<float>(call.log_probs, 0, row) = divisor.log_share(chosen);
  if (!wants_gradient) return;

  const float weight = *at<float>(call.weights, 0, row);
  const float factor = weight / divisor.sum;
  // Backwards, since the row's end is the likeliest to be still in the cache, and one load ahead.
  col -= step;
  Floats<N> next = col >= 0 ? load<N>(logits + col) : Floats<N>{};
  for (; col >= 0; col -= step) {
    Floats<N> values = next;
    if (col >= step) next = load<N>(logits + col - step);
    values = soft_capped(values, cap);
    for (int i = 0; i < N; ++i) {
      const float slope = Capped ? soft_cap_slope(values[i], cap) : 1;
      values[i] = slope * (factor * exp_for<T>(values[i] - divisor.largest) - (col + i == target ? weight : 0));
    }
    store(logits + col, values);
  }
}

}  // namespace

void enqueue(Context& context, const kernel::TokenLogProbs& call) {
  with_packs(call.logits.dtype, packed(call.logits), [&]<class T>(T, auto width) {
    launch(context,
           call.soft_cap != 0 ? token_log_probs_kernel<T, width(), true> : token_log_probs_kernel<T, width(), false>,
           logits_grid(call.logits, width), call);
  });
}

}  // namespace ferrule::cuda
