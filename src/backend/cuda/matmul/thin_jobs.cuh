#pragma once

#include "backend/cuda/matmul/thin_products.h"
#include "backend/cuda/tiles.cuh"

// What the kernels of LoRA's thin products share.
namespace ferrule::cuda {

struct Job : ThinProduct {
  int first_block = 0;
};

struct Jobs {
  Job list[kMaxThinProducts];
  int count = 0;
  int blocks = 0;

  void add(const ThinProduct& product, int64_t job_blocks) {
    list[count++] = {product, blocks};
    blocks += static_cast<int>(job_blocks);
  }

  __device__ const Job& of_this_block() const {
    int index = 0;
    while (index + 1 < count && list[index + 1].first_block <= blockIdx.x) ++index;
    return list[index];
  }
};

__host__ __device__ inline int tiles_in(int64_t size, int tile) { return (static_cast<int>(size) + tile - 1) / tile; }

// A piece of a job's matrix, as it lies in memory.
template <class T, bool RankMajor, int Ranks, int Features>
struct MatrixTile {
  Tile<T, RankMajor ? Ranks : Features, RankMajor ? Features : Ranks> tile;

  template <int Threads>
  __device__ void fetch(const Tensor& matrix, int rank, int feature) {
    const int row = RankMajor ? rank : feature;
    const int col = RankMajor ? feature : rank;
    tile.template fetch<Threads>(at<T>(matrix, row, col), matrix.stride, matrix.rows - row, matrix.cols - col);
  }
  // The right factor whose result has ranks, or features, for columns.
  __device__ Right to_ranks(int rank, int feature) const {
    return RankMajor ? tile.right(rank, feature) : tile.right_transposed(feature, rank);
  }
  __device__ Right to_features(int rank, int feature) const {
    return RankMajor ? tile.right_transposed(rank, feature) : tile.right(feature, rank);
  }
};

}  // namespace ferrule::cuda
