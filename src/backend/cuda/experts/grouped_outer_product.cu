#include "backend/cuda/experts/grouped.cuh"
#include "backend/cuda/slow_paths.h"

// The gradients of experts' weights. A block sums over all rows of its expert, which is the grid's y.
namespace ferrule::cuda {
namespace {

using grouped::source_row;

constexpr int kSide = 64;  // of a tile of dw, and the rows in a step
constexpr int kThreads = kSide / kFragment * kWarp;

template <class T>
__global__ void plain_outer_product_kernel(kernel::GroupedOuterProduct call, Tensor shape) {
  begin_kernel();
  const int first = int_at(call.offsets, blockIdx.y);
  const int end = int_at(call.offsets, blockIdx.y + 1);
  if (first == end) return;
  for_each_pack<1>(shape, [&](int64_t output, int64_t input) {
    float sum = 0;
    for (int row = first; row < end; ++row) {
      sum += load<T, 1>(call.dy, row, output)[0] * load<T, 1>(call.x, source_row(call.x_rows, row), input)[0];
    }
    *at<float>(call.dw, blockIdx.y * shape.rows + output, input) += call.alpha * sum;
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    outer_product_kernel(kernel::GroupedOuterProduct call, unsigned row_blocks) {
  constexpr int kRowPacks = kSide / kPack;
  __shared__ Tile<T, kSide, kSide> dy[2];
  __shared__ Tile<T, kSide, kSide> x[2];
  begin_kernel();
  const int first = int_at(call.offsets, blockIdx.y);
  const int end = int_at(call.offsets, blockIdx.y + 1);
  if (first == end) return;
  const int output = blockIdx.x / row_blocks * kSide;
  const int input = blockIdx.x % row_blocks * kSide;
  const int warp_output = output + warp_index() * kFragment;
  Sums sums[kSide / kFragment];
  pipeline<2>(
      ceil_div(end - first, int{kSide}),
      [&](int step, int stage) {
        const int start = first + step * kSide;
        dy[stage].template fetch<kThreads>(at<T>(call.dy, start, output), call.dy.stride, end - start,
                                           call.dy.cols - output);
        const int col = threadIdx.x % kRowPacks * kPack;
#pragma unroll
        for (int pass = 0; pass < kSide; pass += kThreads / kRowPacks) {
          const int row = pass + threadIdx.x / kRowPacks;
          fetch_pack(shared_address(&x[stage].values[row][col]),
                     at<T>(call.x, source_row(call.x_rows, min(start + row, end - 1)), input + col),
                     start + row < end && input + col < call.x.cols);
        }
      },
      [&](int, int stage) {
        if (warp_output >= call.dy.cols) return;
#pragma unroll
        for (int row = 0; row < kSide; row += kFragment) {
          const Left left = dy[stage].left_transposed(row, warp_index() * kFragment);
#pragma unroll
          for (int n = 0; n < kSide / kFragment; ++n) {
            multiply_add<T>(sums[n], left, x[stage].right_transposed(row, n * kFragment));
          }
        }
      });
#pragma unroll
  for (int n = 0; n < kSide / kFragment; ++n) {
#pragma unroll
    for (int i = 0; i < Sums::kCount; i += 2) {
      const int row = warp_output + Sums::row(i);
      const int col = input + n * kFragment + Sums::col(i);
      if (row >= call.dy.cols || col >= call.x.cols) continue;
      float* place = at<float>(call.dw, blockIdx.y * call.dy.cols + row, col);
      const auto old = load<2>(place);
      store(place, Floats<2>{old[0] + call.alpha * sums[n][i], old[1] + call.alpha * sums[n][i + 1]});
    }
  }
}

bool fits_tensor_cores(const kernel::GroupedOuterProduct& call) {
  return is_half(call.x.dtype) && packed(call.dy, call.x, call.dw);
}

}  // namespace

// A bias's gradient has one column of x, and is a sum that tensor cores would not speed up.
std::string slow_path(const kernel::GroupedOuterProduct& call) {
  return fits_tensor_cores(call) || call.x.cols == 1 ? "" : kPlainExperts;
}

void enqueue(Context& context, const kernel::GroupedOuterProduct& call) {
  const int64_t experts = call.offsets.cols - 1;
  if (fits_tensor_cores(call)) {
    const auto row_blocks = ceil_div<unsigned>(call.x.cols, kSide);
    const Grid grid{blocks(ceil_div<int64_t>(call.dy.cols, kSide) * row_blocks, experts), kThreads};
    return with_half(call.x.dtype,
                     [&]<class T>(T) { launch(context, outer_product_kernel<T>, grid, call, row_blocks); });
  }
  const Tensor shape = call.dw.row_range(0, call.dy.cols);
  Grid grid = pack_grid(shape, 1);
  grid.blocks.y = experts;
  with_float(call.x.dtype, [&]<class T>(T) { launch(context, plain_outer_product_kernel<T>, grid, call, shape); });
}

}  // namespace ferrule::cuda
