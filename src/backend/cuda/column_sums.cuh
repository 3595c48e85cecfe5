#pragma once

#include "backend/cuda/packs.cuh"

// Sums over rows, in an order that does not change, so that a run can be repeated exactly. Groups of rows each leave
// a row of partial sums, and a second kernel adds those up.
namespace ferrule::cuda {

constexpr int kColumnSumWarps = 8;

inline int64_t row_groups_of(int64_t rows) {
  return std::min<int64_t>(ceil_div<int64_t>(rows, 16 * kColumnSumWarps), 64);
}

inline size_t column_sum_bytes(const Tensor& shape) { return row_groups_of(shape.rows) * shape.cols * sizeof(float); }

// Either adds the sums of term(row, col) to a total, or writes this block's part of them.
template <class Term>
__device__ void put_column_sums(int64_t rows, const Tensor& sums, Term term) {
  __shared__ float of_warp[kColumnSumWarps][kWarp];
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int64_t col = int64_t{blockIdx.x} * kWarp + lane;
  float sum = 0;
  if (col < sums.cols) {
#pragma unroll 4
    for (int64_t row = blockIdx.y * kColumnSumWarps + warp; row < rows; row += gridDim.y * kColumnSumWarps) {
      sum += term(row, col);
    }
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp != 0 || col >= sums.cols) return;
  for (int other = 1; other < kColumnSumWarps; ++other) sum += of_warp[other][lane];
  float& target = *at<float>(sums, blockIdx.y, col);
  target = gridDim.y == 1 ? target + sum : sum;
}

inline Grid column_sum_grid(const Tensor& sums) {
  return {blocks(ceil_div<int64_t>(sums.cols, kWarp), sums.rows), kColumnSumWarps * kWarp};
}

// total += the sum of the parts' rows.
void add_parts(Context& context, const Tensor& parts, const Tensor& total);

// `function(call, sums)` must call put_column_sums(). `space` has column_sum_bytes().
template <class Call>
void add_column_sums(Context& context, void (*function)(Call, Tensor), const Call& call, int64_t rows,
                     const Tensor& total, std::byte* space) {
  const Tensor sums = row_groups_of(rows) == 1 ? total : Tensor{space}.reshaped(row_groups_of(rows), total.cols);
  launch(context, function, column_sum_grid(sums), call, sums);
  if (sums.rows > 1) add_parts(context, sums, total);
}

}  // namespace ferrule::cuda
