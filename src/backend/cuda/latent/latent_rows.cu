#include "backend/cuda/latent/key_rows.cuh"

// What happens to a token's rows on their way to latent attention.
namespace ferrule::cuda {
namespace {

constexpr int kRowThreads = 128;

// `pairs` has only a shape: a column for each pair of each head.
template <class T>
__global__ void rotate_heads_kernel(kernel::RotateHeads call, Tensor pairs) {
  begin_kernel();
  const auto half = static_cast<unsigned>(call.rotation.cols / 2);
  for_each_pack<1>(pairs, [&](int64_t row, unsigned pair) {
    const unsigned i = pair % half;
    T* low = at<T>(call.x, row, pair / half * call.step + (call.interleaved ? 2 * i : i));
    T* high = low + (call.interleaved ? 1 : half);
    const float cos = *at<float>(call.rotation, row, i);
    const float sin = *at<float>(call.rotation, row, half + i) * (call.inverse ? -1.0F : 1.0F);
    const auto x = static_cast<float>(*low);
    const auto y = static_cast<float>(*high);
    *low = static_cast<T>(x * cos - y * sin);
    *high = static_cast<T>(y * cos + x * sin);
  });
}

template <class T>
__global__ void layer_norm_kernel(kernel::LayerNorm call) {
  begin_kernel();
  const auto x = [&](int64_t col) { return load<T, 1>(call.x, blockIdx.x, col)[0]; };
  const auto mean_of = [&](auto term) {
    float sum = 0;
    for (int64_t col = threadIdx.x; col < call.x.cols; col += kRowThreads) sum += term(col);
    return reduce_block(sum) / static_cast<float>(call.x.cols);
  };
  const float mean = mean_of(x);
  const float factor = rsqrtf(mean_of([&](int64_t col) { return (x(col) - mean) * (x(col) - mean); }) + call.eps);
  for (int64_t col = threadIdx.x; col < call.x.cols; col += kRowThreads) {
    const float y = (x(col) - mean) * factor * load<T, 1>(call.weight, 0, col)[0] + load<T, 1>(call.bias, 0, col)[0];
    *at<T>(call.y, blockIdx.x, col) = static_cast<T>(y);
  }
}

template <class T, int N>
__global__ void store_key_rows_kernel(kernel::StoreKeyRows call) {
  begin_kernel();
  const TokenKeys keys(call.cache, blockIdx.x);
  T* target = at<T>(call.cache.rows, keys.row(keys.size - 1));
  for (int col = threadIdx.x * N; col < call.x.cols; col += kRowThreads * N) {
    *reinterpret_cast<Pack<T, N>*>(target + col) = read_pack<N>(at<T>(call.x, blockIdx.x, col));
  }
}

}  // namespace

void enqueue(Context& context, const kernel::RotateHeads& call) {
  const Tensor pairs{.rows = call.x.rows, .cols = call.heads * call.rotation.cols / 2};
  with_float(call.x.dtype,
             [&]<class T>(T) { launch(context, rotate_heads_kernel<T>, pack_grid(pairs, 1), call, pairs); });
}

void enqueue(Context& context, const kernel::LayerNorm& call) {
  with_float(call.x.dtype,
             [&]<class T>(T) { launch(context, layer_norm_kernel<T>, {blocks(call.x.rows), kRowThreads}, call); });
}

void enqueue(Context& context, const kernel::StoreKeyRows& call) {
  with_packs(call.x.dtype, packed(call.x, call.cache.rows), [&]<class T>(T, auto width) {
    launch(context, store_key_rows_kernel<T, width()>, {blocks(call.x.rows), kRowThreads}, call);
  });
}

}  // namespace ferrule::cuda
