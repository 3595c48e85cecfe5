#include "backend/cuda/activations.cuh"
#include "backend/cuda/column_sums.cuh"

namespace ferrule::cuda {
namespace {

constexpr int kMaxThreads = 512;

// A block for each row.
Grid row_grid(const Tensor& shape, int width) {
  const int64_t threads = std::min<int64_t>(round_up<int64_t>(shape.cols / width, kWarp), kMaxThreads);
  return {blocks(shape.rows), static_cast<int>(threads)};
}

template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, 3) add_rms_norm_kernel(kernel::AddRmsNorm call) {
  begin_kernel();
  add_rms_norm<T, N>(call, blockIdx.x, [&](int64_t col, const Floats<N>& sum, const Floats<N>& y) {
    if (call.sum.data != nullptr) store<T>(call.sum, blockIdx.x, col, sum);
    store<T>(call.y, blockIdx.x, col, y);
  });
}

// Leaves each row's 1 / rms in `factors`, for the weight's gradient.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    add_rms_norm_backward_kernel(kernel::AddRmsNormBackward call, float* factors) {
  begin_kernel();
  struct Part {
    Floats<N> sum;
    Floats<N> dnormed;
  };
  const int64_t row = blockIdx.x;
  const auto part_at = [&](int64_t col) {
    Part part{load<T, N>(call.sum, row, col), load<T, N>(call.dy, row, col)};
    const auto weight = load<T, N>(call.weight, 0, col);
    for (int i = 0; i < N; ++i) part.dnormed[i] *= weight[i];
    return part;
  };
  const int64_t first = threadIdx.x * N;
  const int64_t step = blockDim.x * N;
  Part part = first < call.sum.cols ? part_at(first) : Part{};
  float squares = 0;
  float dot = 0;
  for (int64_t col = first; col < call.sum.cols; col += step) {
    const Part next = col == first ? part : part_at(col);
    for (int i = 0; i < N; ++i) {
      squares += next.sum[i] * next.sum[i];
      dot += next.sum[i] * next.dnormed[i];
    }
  }
  const auto count = static_cast<float>(call.sum.cols);
  const float factor = rsqrtf(reduce_block(squares) / count + call.eps);
  const float projection = reduce_block(dot) / count * factor * factor;
  if (threadIdx.x == 0) factors[row] = factor;
  for (int64_t col = first; col < call.sum.cols; col += step) {
    if (col != first) part = part_at(col);
    auto dx = call.dsum.data != nullptr ? load<T, N>(call.dsum, row, col) : Floats<N>{};
    for (int i = 0; i < N; ++i) dx[i] += factor * (part.dnormed[i] - part.sum[i] * projection);
    store<T>(call.dx, row, col, dx);
  }
}

struct WeightTerms {
  Tensor dy;
  Tensor sum;
  const float* factors;
};

template <class T>
__global__ void norm_weight_gradient_kernel(WeightTerms terms, Tensor sums) {
  begin_kernel();
  put_column_sums(terms.sum.rows, sums, [&](int64_t row, int64_t col) {
    return load<T, 1>(terms.dy, row, col)[0] * load<T, 1>(terms.sum, row, col)[0] * terms.factors[row];
  });
}

}  // namespace

void enqueue(Context& context, const kernel::AddRmsNorm& call) {
  with_packs(call.x.dtype, packed(call.x, call.update, call.weight, call.sum, call.y), [&]<class T>(T, auto width) {
    launch(context, add_rms_norm_kernel<T, width()>, row_grid(call.x, width), call);
  });
}

size_t scratch_bytes(const kernel::AddRmsNormBackward& call) {
  return call.sum.rows * sizeof(float) + (call.dweight ? column_sum_bytes(call.sum) : 0);
}

void enqueue(Context& context, const kernel::AddRmsNormBackward& call) {
  auto* factors = reinterpret_cast<float*>(context.scratch.data());
  with_packs(call.sum.dtype, packed(call.sum, call.weight, call.dy, call.dsum, call.dx), [&]<class T>(T, auto width) {
    launch(context, add_rms_norm_backward_kernel<T, width()>, row_grid(call.sum, width), call, factors);
    if (!call.dweight) return;
    add_column_sums(context, norm_weight_gradient_kernel<T>, WeightTerms{call.dy, call.sum, factors}, call.sum.rows,
                    call.dweight, reinterpret_cast<std::byte*>(factors + call.sum.rows));
  });
}

}  // namespace ferrule::cuda
