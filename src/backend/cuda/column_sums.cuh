#pragma once

#include "backend/cuda/packs.cuh"

namespace ferrule::cuda {

constexpr int kColumnSumWarps = 8;

// The grid for add_column_sums().
inline Grid column_sum_grid(const Tensor& shape) {
  const int64_t row_groups = std::min<int64_t>(ceil_div<int64_t>(shape.rows, 16 * kColumnSumWarps), 64);
  return {blocks(ceil_div<int64_t>(shape.cols, kWarp), row_groups), kColumnSumWarps * kWarp};
}

// total[col] += the sum of term(row, col) over the rows.
template <class Term>
__device__ void add_column_sums(int64_t rows, const Tensor& total, Term term) {
  __shared__ float of_warp[kColumnSumWarps][kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int64_t col = int64_t{blockIdx.x} * kWarp + lane;
  float sum = 0;
  if (col < total.cols) {
#pragma unroll 4
    for (int64_t row = blockIdx.y * kColumnSumWarps + warp; row < rows; row += gridDim.y * kColumnSumWarps) {
      sum += term(row, col);
    }
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || col >= total.cols) return;
  for (int other = 1; other < kColumnSumWarps; ++other) sum += of_warp[other][lane];
  atomicAdd(at<float>(total, 0, col), sum);
}

}  // namespace ferrule::cuda
