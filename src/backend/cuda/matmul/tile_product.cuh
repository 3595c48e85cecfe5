#pragma once

#include "backend/cuda/tiles.cuh"

// A block's tile of a product whose operands may be rows that lie anywhere.
namespace ferrule::cuda {

constexpr int kRowLanes = 8;

// Starts to read `cols` elements of each row from source + offset_of(row), and makes the rest zeros, and all of a row
// whose offset is negative.
template <int Threads, class T, int Rows, int Cols, class OffsetOf>
__device__ void fetch_rows(Tile<T, Rows, Cols>& tile, const T* source, int cols, OffsetOf offset_of) {
  static_assert(Rows % (Threads / kRowLanes) == 0 && Cols % (kRowLanes * kPack) == 0);
#pragma unroll
  for (int first_row = 0; first_row < Rows; first_row += Threads / kRowLanes) {
    const int row = first_row + threadIdx.x / kRowLanes;
    const int64_t offset = offset_of(row);
#pragma unroll
    for (int first_col = 0; first_col < Cols; first_col += kRowLanes * kPack) {
      const int col = first_col + threadIdx.x % kRowLanes * kPack;
      fetch_pack(shared_address(&tile.values[row][col]), source + offset + col, offset >= 0 && col < cols);
    }
  }
}

// Trades sums with the neighbouring lane, and calls body(row, col, values) with four that lie side by side.
template <class Body>
__device__ void for_each_quad(const Sums& sums, Body body) {
  const bool odd = lane_index() % 2 != 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Floats<4> quad;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float early = sums[2 * half + i];
      const float late = sums[4 + 2 * half + i];
      const float traded = __shfl_xor_sync(kAllLanes, odd ? early : late, 1);
      quad[i] = odd ? traded : early;
      quad[2 + i] = odd ? late : traded;
    }
    body(Sums::row_of_half(half), (odd ? 8 : 0) + (lane_index() & 2) * 2, quad);
  }
}

// A matrix of whole packs as it is stored, with zeros beyond its ends.
template <class T>
struct Operand {
  const T* data;
  int64_t stride;
  int rows;
  int cols;
  const int32_t* indices = nullptr;  // if present, the rows of data that it consists of

  __device__ Operand from(int row, int col) const {
    if (indices != nullptr) return {data + col, stride, rows - row, cols - col, indices + row};
    return {data + row * stride + col, stride, rows - row, cols - col};
  }
  __device__ int64_t offset(int row) const {
    if (row >= rows) return -1;
    return (indices != nullptr ? indices[row] : row) * stride;
  }
};

template <class T>
struct Operands {
  Operand<T> left;
  Operand<T> right;
};

// Which way the terms of a sum run through an operand.
enum class Depth : uint8_t { AlongRows, DownColumns };

constexpr int kProductRows = 64;
constexpr int kProductCols = 128;
constexpr int kProductDepth = 64;
constexpr int kProductThreads = 4 * kWarp;

// Each warp has a quarter of the tile.
template <class T, Depth LeftDepth, Depth RightDepth>
class TileProduct {
  static constexpr int kRowParts = kProductRows / 2 / kFragment;
  static constexpr int kColParts = kProductCols / 2 / kFragment;
  static constexpr bool kLeftDown = LeftDepth == Depth::DownColumns;
  static constexpr bool kRightDown = RightDepth == Depth::DownColumns;

  template <int Lines, bool Down>
  using Piece = Tile<T, Down ? kProductDepth : Lines, Down ? Lines : kProductDepth>;
  struct Stage {
    Piece<kProductRows, kLeftDown> left;
    Piece<kProductCols, kRightDown> right;
  };

 public:
  static Grid grid(dim3 blocks) { return {blocks, kProductThreads, 2 * sizeof(Stage)}; }

  // Adds kProductDepth terms in each step, from the corners of operands_of(step).
  template <class OperandsOf>
  __device__ void add_steps(int steps, OperandsOf operands_of) {
    Stage* stages = &shared_as<Stage>();
    const auto fetch = [](auto& piece, const Operand<T>& operand) {
      fetch_rows<kProductThreads>(piece, operand.data, operand.cols, [&](int row) { return operand.offset(row); });
    };
    pipeline<2>(
        steps,
        [&](int step, int stage) {
          const Operands<T> operands = operands_of(step);
          fetch(stages[stage].left, operands.left);
          fetch(stages[stage].right, operands.right);
        },
        [&](int, int stage) { multiply(stages[stage]); });
  }

  // Over the whole depth of the right operand.
  __device__ void add(const Operand<T>& left, const Operand<T>& right) {
    add_steps(ceil_div(kRightDown ? right.rows : right.cols, kProductDepth), [&](int step) {
      const int done = step * kProductDepth;
      return Operands<T>{kLeftDown ? left.from(done, 0) : left.from(0, done),
                         kRightDown ? right.from(done, 0) : right.from(0, done)};
    });
  }

  // Calls body(row, col, values) for each four neighbours in the first rows and columns.
  template <class Body>
  __device__ void for_each(int rows, int cols, Body body) const {
#pragma unroll
    for (int m = 0; m < kRowParts; ++m) {
#pragma unroll
      for (int n = 0; n < kColParts; ++n) {
        for_each_quad(sums_[m][n], [&](int row, int col, const Floats<4>& quad) {
          if (first_row(m) + row < rows && first_col(n) + col < cols)
            body(first_row(m) + row, first_col(n) + col, quad);
        });
      }
    }
  }

  // Replaces each sum with change(row, col, sum, the other product's sum).
  template <class Change>
  __device__ void transform(const TileProduct& other, Change change) {
#pragma unroll
    for (int m = 0; m < kRowParts; ++m) {
#pragma unroll
      for (int n = 0; n < kColParts; ++n) {
#pragma unroll
        for (int i = 0; i < Sums::kCount; ++i) {
          sums_[m][n][i] =
              change(first_row(m) + Sums::row(i), first_col(n) + Sums::col(i), sums_[m][n][i], other.sums_[m][n][i]);
        }
      }
    }
  }

 private:
  __device__ static int first_row(int part) { return (warp_index() / 2 * kRowParts + part) * kFragment; }
  __device__ static int first_col(int part) { return (warp_index() % 2 * kColParts + part) * kFragment; }

  __device__ void multiply(const Stage& stage) {
#pragma unroll
    for (int k = 0; k < kProductDepth; k += kFragment) {
      Left lefts[kRowParts];
#pragma unroll
      for (int m = 0; m < kRowParts; ++m) {
        lefts[m] = kLeftDown ? stage.left.left_transposed(k, first_row(m)) : stage.left.left(first_row(m), k);
      }
#pragma unroll
      for (int n = 0; n < kColParts; ++n) {
        const Right right =
            kRightDown ? stage.right.right_transposed(k, first_col(n)) : stage.right.right(first_col(n), k);
#pragma unroll
        for (int m = 0; m < kRowParts; ++m) multiply_add<T>(sums_[m][n], lefts[m], right);
      }
    }
  }

  Sums sums_[kRowParts][kColParts];
};

}  // namespace ferrule::cuda
