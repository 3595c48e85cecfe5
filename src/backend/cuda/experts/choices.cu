#include "backend/cuda/tiles.cuh"

// From the experts' sorted rows back to tokens.
namespace ferrule::cuda {
namespace {

constexpr int kWarps = 8;

template <class T, int N>
__global__ void combine_kernel(kernel::CombineChoices call) {
  begin_kernel();
  for_each_pack<N>(call.out, [&](int64_t token, int64_t col) {
    Floats<N> sum = call.base.data != nullptr ? load<T, N>(call.base, token, col) : Floats<N>{};
#pragma unroll 8
    for (int k = 0; k < call.places.cols; ++k) {
      const float weight = call.weights.data != nullptr ? *at<float>(call.weights, token, k) : 1;
      const auto row = load<T, N>(call.sorted, *at<int32_t>(call.places, token, k), col);
      for (int i = 0; i < N; ++i) sum[i] += weight * row[i];
    }
    store<T>(call.out, token, col, sum);
  });
}

// A warp for each choice.
template <class T, int N>
__global__ void combine_backward_kernel(kernel::CombineChoicesBackward call) {
  begin_kernel();
  const int choice = blockIdx.x * kWarps + warp_index();
  const int token = choice / static_cast<int>(call.places.cols);
  const int k = choice % static_cast<int>(call.places.cols);
  if (token >= call.places.rows) return;
  const int place = *at<int32_t>(call.places, token, k);
  const float weight = *at<float>(call.weights, token, k);
  float dot = 0;
#pragma unroll 2
  for (int col = lane_index() * N; col < call.dout.cols; col += kWarp * N) {
    auto dout = load<T, N>(call.dout, token, col);
    const auto row = load<T, N>(call.sorted, place, col);
    for (int i = 0; i < N; ++i) {
      dot += dout[i] * row[i];
      dout[i] *= weight;
    }
    store<T>(call.dsorted, place, col, dout);
  }
  dot = reduce_lanes(dot);
  if (lane_index() == 0) *at<float>(call.dweights, token, k) = dot;
}

}  // namespace

void enqueue(Context& context, const kernel::CombineChoices& call) {
  with_packs(call.out.dtype, packed(call.sorted, call.base, call.out), [&]<class T>(T, auto width) {
    launch(context, combine_kernel<T, width()>, pack_grid(call.out, width), call);
  });
}

void enqueue(Context& context, const kernel::CombineChoicesBackward& call) {
  const Grid grid{blocks(ceil_div<int64_t>(call.places.count(), kWarps)), kWarps * kWarp};
  with_packs(call.dout.dtype, packed(call.sorted, call.dout, call.dsorted),
             [&]<class T>(T, auto width) { launch(context, combine_backward_kernel<T, width()>, grid, call); });
}

}  // namespace ferrule::cuda
