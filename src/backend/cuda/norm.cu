#include "backend/cuda/activations.cuh"
#include "backend/cuda/column_sums.cuh"
#include "backend/cuda/norm.h"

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
  release_successor();
  // When decoding, the weight would come from memory behind the next product's loads.
  if (gridDim.x == 1 && threadIdx.x * N < call.weight.cols) prefetch(at<T>(call.weight, 0, threadIdx.x * N));
  wait_for_predecessor();
  add_rms_norm<T, N>(call, blockIdx.x, [&](int64_t col, const Floats<N>& sum, const Floats<N>& y) {
    if (call.sum.data != nullptr) store<T>(call.sum, blockIdx.x, col, sum);
    store<T>(call.y, blockIdx.x, col, y);
  });
}

// If `next` is present it norms the result, of which each thread reads back only what it wrote.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 2 ? 3 : 2)
    add_normed_kernel(kernel::AddNormed call, kernel::AddRmsNorm next) {
  release_successor();
  const bool has_next = next.y.data != nullptr;
  const int row = blockIdx.x;
  const bool has_pack = threadIdx.x * N < call.weight.cols;
  if (gridDim.x == 1 && has_pack) {
    prefetch(at<T>(call.weight, 0, threadIdx.x * N));
    if (has_next) prefetch(at<T>(next.weight, 0, threadIdx.x * N));
  }
  wait_for_predecessor();
  if (has_pack) prefetch(at<T>(call.x, row, threadIdx.x * N));
  const float scale = call.scale.data != nullptr ? *at<float>(call.scale, 0) : 1;
  const kernel::AddRmsNorm norm{
      .x = call.update, .weight = call.weight, .eps = call.eps, .weight_offset = call.weight_offset};
  add_rms_norm<T, N>(norm, row, [&](int64_t col, const Floats<N>&, const Floats<N>& normed) {
    auto out = load<T, N>(call.x, row, col);
    for (int i = 0; i < N; ++i) out[i] = scale * (out[i] + normed[i]);
    store<T>(call.out, row, col, out);
  });
  if (!has_next) return;
  add_rms_norm<T, N>(next, row,
                     [&](int64_t col, const Floats<N>&, const Floats<N>& y) { store<T>(next.y, row, col, y); });
}

bool has_packs(const kernel::AddNormed& call) { return packed(call.x, call.update, call.weight, call.out); }

void add_normed(Context& context, const kernel::AddNormed& call, const kernel::AddRmsNorm& next) {
  with_packs(call.x.dtype, has_packs(call), [&]<class T>(T, auto width) {
    launch(context, add_normed_kernel<T, width()>, row_grid(call.x, width), call, next);
  });
}

// Two sums over the block, for the wait of one. A kernel may call it once.
__device__ float2 reduce_block_pair(float first, float second) {
  __shared__ float2 of_warp[kWarp];
  const float2 own = {reduce_lanes(first), reduce_lanes(second)};
  const int lane = threadIdx.x % kWarp;
  if (lane == 0) of_warp[threadIdx.x / kWarp] = own;
  __syncthreads();
  const float2 part = lane < blockDim.x / kWarp ? of_warp[lane] : float2{};
  return {reduce_lanes(part.x), reduce_lanes(part.y)};
}

// Leaves each row's 1 / rms in `factors`, for the weight's gradient.
template <class T, int N>
__global__ void __launch_bounds__(kMaxThreads, sizeof(T) == 2 ? 2 : 1)
    add_rms_norm_backward_kernel(kernel::AddRmsNormBackward call, float* factors) {
  begin_kernel();
  // A thread's first, usually its only one, stays in registers.
  struct Part {
    Pack<T, N> sum, dy, weight, dsum;

    __device__ float x(int i) const { return static_cast<float>(sum[i]); }
    __device__ float dnormed(int i, float offset) const {
      return static_cast<float>(dy[i]) * (offset + static_cast<float>(weight[i]));
    }
  };
  const int row = blockIdx.x;
  const auto part_at = [&](int col) {
    return Part{read_pack<N>(at<T>(call.sum, row, col)), read_pack<N>(at<T>(call.dy, row, col)),
                read_pack<N>(at<T>(call.weight, 0, col)),
                call.dsum.data != nullptr ? read_pack<N>(at<T>(call.dsum, row, col)) : Pack<T, N>{}};
  };
  const int first = threadIdx.x * N;
  const int step = blockDim.x * N;
  const int cols = static_cast<int>(call.sum.cols);
  float squares = 0;
  float dot = 0;
  const auto add = [&](const Part& part) {
    for (int i = 0; i < N; ++i) {
      squares += part.x(i) * part.x(i);
      dot += part.x(i) * part.dnormed(i, call.weight_offset);
    }
  };
#pragma unroll 1
  for (int col = first + step; col < cols; col += step) add(part_at(col));
  const Part own = first < cols ? part_at(first) : Part{};
  add(own);
  const float2 totals = reduce_block_pair(squares, dot);
  const float factor = rsqrtf(totals.x / static_cast<float>(cols) + call.eps);
  const float projection = totals.y / static_cast<float>(cols) * factor * factor;
  if (threadIdx.x == 0) factors[row] = factor;
  const auto write = [&](int col, const Part& part) {
    auto dx = widened(part.dsum);
    for (int i = 0; i < N; ++i) dx[i] += factor * (part.dnormed(i, call.weight_offset) - part.x(i) * projection);
    store<T>(call.dx, row, col, dx);
  };
  if (first < cols) write(first, own);
#pragma unroll 1
  for (int col = first + step; col < cols; col += step) write(col, part_at(col));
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

void enqueue(Context& context, const kernel::AddNormed& call) { add_normed(context, call, {}); }

bool enqueue_fused(Context& context, const kernel::AddNormed& first, const kernel::AddRmsNorm& second) {
  // Rows run in any order, so y may reuse the first call's memory only row for row.
  const auto is_spared = [&](const Tensor& read) { return read == second.y || !overlap(read, second.y); };
  if (second.x != first.out || second.update || !has_packs(first) || !packed(second.weight, second.y) ||
      !std::ranges::all_of(std::array{first.x, first.update, first.weight, first.scale}, is_spared)) {
    return false;
  }
  add_normed(context, first, second);
  return true;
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
