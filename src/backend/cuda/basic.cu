#include "backend/cuda/logits.cuh"

namespace ferrule::cuda {
namespace {

using Function = kernel::Map::Function;

// These kernels are small and many, so each tests its types as it runs and is compiled once.
__device__ float element(const Tensor& tensor, int64_t row, int64_t col) {
  if (tensor.data == nullptr) return 1;
  row = tensor.rows > 1 ? row : 0;
  col = tensor.cols > 1 ? col : 0;
  if (tensor.dtype == DType::F32) return *at<float>(tensor, row, col);
  return tensor.dtype == DType::BF16 ? static_cast<float>(*at<Bf16>(tensor, row, col))
                                     : static_cast<float>(*at<F16>(tensor, row, col));
}

__device__ float apply(const kernel::Map& call, float a, float b) {
  switch (call.function) {
    case Function::Sum:
      return call.alpha * a + call.beta * b;
    case Function::Product:
      return call.alpha * a * b;
    case Function::Quotient:
      return call.alpha * a / b;
    case Function::Larger:
      return fmaxf(a, call.beta * b);
    case Function::AtLeast:
      return a >= call.beta * b ? 1 : 0;
    case Function::Log:
      return logf(a);
    case Function::Gated:
      return call.alpha * a * sigmoid_for<float>(call.beta * b);
    case Function::SoftCap:
      return soft_capped(a, call.alpha);
    default:
      return sigmoid_for<float>(a);
  }
}

// N elements from `col` on.
template <int N>
__device__ Floats<N> elements(const Tensor& tensor, int64_t row, int64_t col) {
  if (N == 1 || tensor.data == nullptr || tensor.cols == 1) {
    Floats<N> repeated;
    for (float& value : repeated.values) value = element(tensor, row, col);
    return repeated;
  }
  row = tensor.rows > 1 ? row : 0;
  if (tensor.dtype == DType::F32) return load<float, N>(tensor, row, col);
  return tensor.dtype == DType::BF16 ? load<Bf16, N>(tensor, row, col) : load<F16, N>(tensor, row, col);
}

template <class T, int N>
__global__ void map_kernel(kernel::Map call) {
  begin_kernel();
  for_each_pack<N>(call.out, [&](int64_t row, int64_t col) {
    Floats<N> a = elements<N>(call.a, row, col);
    const Floats<N> b = elements<N>(call.b, row, col);
#pragma unroll
    for (int i = 0; i < N; ++i) a[i] = apply(call, a[i], b[i]);
    store<T>(call.out, row, col, a);
  });
}

constexpr int kRowWarps = 8;

Grid warp_for_each_row(const Tensor& x) { return {blocks(ceil_div<int64_t>(x.rows, kRowWarps)), kRowWarps * kWarp}; }

__device__ int64_t row_of_warp() { return int64_t{blockIdx.x} * kRowWarps + threadIdx.x / kWarp; }

template <class Term, class Combine = Plus>
__device__ float reduce_row(int64_t cols, float start, Term term, Combine combine = {}) {
  for (int64_t col = threadIdx.x % kWarp; col < cols; col += kWarp) start = combine(start, term(col));
  return reduce_lanes(start, kWarp, combine);
}

__global__ void sum_columns_kernel(kernel::SumColumns call) {
  begin_kernel();
  const int64_t row = row_of_warp();
  if (row >= call.x.rows) return;
  const float sum = reduce_row(call.x.cols, 0, [&](int64_t col) { return element(call.x, row, col); });
  if (threadIdx.x % kWarp == 0) *at<float>(call.sums, row) = sum;
}

// A block for each row.
__global__ void sum_many_columns_kernel(kernel::SumColumns call) {
  begin_kernel();
  float sum = 0;
#pragma unroll 4
  for (int64_t col = threadIdx.x; col < call.x.cols; col += blockDim.x) sum += element(call.x, blockIdx.x, col);
  sum = reduce_block(sum);
  if (threadIdx.x == 0) *at<float>(call.sums, blockIdx.x) = sum;
}

__global__ void softmax_kernel(kernel::Softmax call) {
  begin_kernel();
  const int64_t row = row_of_warp();
  if (row >= call.x.rows) return;
  const float* x = at<float>(call.x, row);
  const float largest = reduce_row(call.x.cols, -INFINITY, [&](int64_t col) { return x[col]; }, Larger{});
  const float divisor = reduce_row(call.x.cols, 0, [&](int64_t col) { return expf(x[col] - largest); });
  for (int64_t col = threadIdx.x % kWarp; col < call.x.cols; col += kWarp)
    *at<float>(call.out, row, col) = expf(x[col] - largest) / divisor;
}

__global__ void mark_columns_kernel(kernel::MarkColumns call) {
  begin_kernel();
  for_each_pack<1>(call.out, [&](int64_t row, int64_t col) {
    bool marked = false;
    for (int i = 0; i < call.columns.cols; ++i) marked |= *at<int32_t>(call.columns, row, i) == col;
    *at<float>(call.out, row, col) = marked ? 1 : 0;
  });
}

__global__ void number_units_kernel(kernel::NumberUnits call) {
  begin_kernel();
  for_each_pack<1>(call.units, [&](int64_t, int64_t token) {
    if (int_at(call.positions, token) != 0) return;
    number_units(call, at<int32_t>(call.ids, 0), at<int32_t>(call.positions, 0), at<int32_t>(call.units, 0),
                 static_cast<int32_t>(token));
  });
}

}  // namespace

void enqueue(Context& context, const kernel::Map& call) {
  // A small map is done sooner with a thread for each element.
  constexpr int64_t kManyElements = 1 << 16;
  const auto has_packs = [](const Tensor& input) { return input.cols == 1 || packed(input); };
  const bool by_packs = call.out.count() >= kManyElements && packed(call.out) && has_packs(call.a) && has_packs(call.b);
  with_packs(call.out.dtype, by_packs, [&]<class T>(T, auto width) {
    launch(context, map_kernel<T, width()>, pack_grid(call.out, width), call);
  });
}

void enqueue(Context& context, const kernel::SumColumns& call) {
  constexpr int kLongRow = 1024;
  if (call.x.cols >= kLongRow) return launch(context, sum_many_columns_kernel, {blocks(call.x.rows), kLongRow}, call);
  launch(context, sum_columns_kernel, warp_for_each_row(call.x), call);
}

void enqueue(Context& context, const kernel::Softmax& call) {
  launch(context, softmax_kernel, warp_for_each_row(call.x), call);
}

void enqueue(Context& context, const kernel::MarkColumns& call) {
  launch(context, mark_columns_kernel, pack_grid(call.out, 1), call);
}

void enqueue(Context& context, const kernel::NumberUnits& call) {
  launch(context, number_units_kernel, pack_grid(call.units, 1), call);
}

}  // namespace ferrule::cuda
