#include "backend/cuda/packs.cuh"

namespace ferrule::cuda {
namespace {

constexpr int kSumBlocks = 1024;
constexpr int kSumThreads = 256;
constexpr int kWidth = 4;  // floats in one 16-byte access

bool starts_aligned(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0; }

template <int N>
__global__ void partial_squares_kernel(Tensor x, double* partial_sums) {
  begin_kernel();
  const int64_t thread = blockIdx.x * blockDim.x + threadIdx.x;
  const int64_t whole = x.cols / N * N;
  double sum = 0;
#pragma unroll 4
  for (int64_t col = thread * N; col < whole; col += gridDim.x * blockDim.x * N) {
    const auto values = load<float, N>(x, 0, col);
    float squares = 0;
    for (int i = 0; i < N; ++i) squares += values[i] * values[i];
    sum += squares;
  }
  if (whole + thread < x.cols) {
    const float value = *at<float>(x, 0, whole + thread);
    sum += value * value;
  }
  sum = reduce_block(sum);
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = sum;
}

__global__ void total_kernel(const double* partial_sums, unsigned count, Tensor total) {
  begin_kernel();
  const double sum = reduce_block(threadIdx.x < count ? partial_sums[threadIdx.x] : 0.0);
  if (threadIdx.x == 0) *at<float>(total, 0) = static_cast<float>(sum);
}

template <int N>
__global__ void adamw_kernel(kernel::AdamW call) {
  begin_kernel();
  for_each_pack<N>(call.master, [&](int64_t, int64_t col) {
    auto master = load<float, N>(call.master, 0, col);
    auto m = load<float, N>(call.m, 0, col);
    auto v = load<float, N>(call.v, 0, col);
    const auto gradient = load<float, N>(call.gradient, 0, col);
    for (int i = 0; i < N; ++i) {
      const float g = gradient[i] * call.gradient_scale;
      m[i] = call.beta1 * m[i] + (1 - call.beta1) * g;
      v[i] = call.beta2 * v[i] + (1 - call.beta2) * g * g;
      const float direction = m[i] / call.correction1 / (sqrtf(v[i] / call.correction2) + call.eps);
      master[i] -= call.learning_rate * (direction + call.weight_decay * master[i]);
    }
    store<float>(call.master, 0, col, master);
    store<float>(call.m, 0, col, m);
    store<float>(call.v, 0, col, v);
    store<float>(call.gradient, 0, col, Floats<N>{});
    if (call.working.data == nullptr) return;
    call.working.dtype == DType::BF16 ? store<Bf16>(call.working, 0, col, master)
                                      : store<F16>(call.working, 0, col, master);
  });
}

template <int N>
void update_range(Context& context, kernel::AdamW call, int64_t first, int64_t count) {
  if (count == 0) return;
  for (Tensor* tensor : {&call.master, &call.gradient, &call.m, &call.v, &call.working}) {
    if (*tensor) *tensor = tensor->col_range(first, count);
  }
  launch(context, adamw_kernel<N>, pack_grid(call.master, N), call);
}

}  // namespace

size_t scratch_bytes(const kernel::SumSquares&) { return kSumBlocks * sizeof(double); }

void enqueue(Context& context, const kernel::SumSquares& call) {
  auto* partial_sums = reinterpret_cast<double*>(context.scratch.data());
  const dim3 grid = blocks(std::clamp<int64_t>(call.x.cols / (kSumThreads * kWidth), 1, kSumBlocks));
  launch(context, starts_aligned(call.x) ? partial_squares_kernel<kWidth> : partial_squares_kernel<1>,
         {grid, kSumThreads}, call.x, partial_sums);
  launch(context, total_kernel, {blocks(1), kSumBlocks}, partial_sums, grid.x, call.total);
}

void enqueue(Context& context, const kernel::AdamW& call) {
  const bool aligned =
      std::ranges::all_of(std::array{call.master, call.gradient, call.m, call.v, call.working}, starts_aligned);
  const int64_t whole = aligned ? call.master.cols / kWidth * kWidth : 0;
  update_range<kWidth>(context, call, 0, whole);
  update_range<1>(context, call, whole, call.master.cols - whole);
}

}  // namespace ferrule::cuda
