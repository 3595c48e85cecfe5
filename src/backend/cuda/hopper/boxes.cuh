#pragma once

#include "backend/cuda/hopper/ring.cuh"

// Rows of attention heads in shared memory.
namespace ferrule::cuda::groups {

// A matrix as swizzled boxes side by side.
template <class T, int Rows, int Dim>
struct Boxes {
  static constexpr int kBoxBytes = Rows * kRowBytes;
  static constexpr int kBytes = Rows * Dim * 2;
  // Each feeding thread has one pack of a row, in each of kPasses passes.
  static constexpr int kRowPacks = Dim / kPack;
  static constexpr int kPassRows = kGroupThreads / kRowPacks;
  static constexpr int kPasses = Rows / kPassRows;
  static constexpr int kGroupPasses = std::min(Rows, int{kGroupRows}) / kPassRows;
  // The swizzle repeats every 8 rows, which is after so many passes.
  static constexpr int kSwizzlePasses = std::max(8 / kPassRows, 1);

  uint32_t address;

  __device__ static int own_pack() { return threadIdx.x % kRowPacks; }
  __device__ static int own_row(int pass) { return pass * kPassRows + threadIdx.x / kRowPacks; }
  __device__ static bool is_own(int pass, int rows, int dim) {
    return pass * kPassRows < (own_pack() * kPack < dim ? rows - own_row(0) : 0);
  }
  __device__ uint32_t own_place(int pass) const {
    return address + own_pack() / kBoxPacks * kBoxBytes + (pass - pass % kSwizzlePasses) * kPassRows * kRowBytes +
           swizzled<kRowBytes>(own_row(pass % kSwizzlePasses), own_pack() % kBoxPacks);
  }

  // Starts to read the `part`-th kGroupRows rows from one head of `source`, from its column `col` on. Rows from `rows`
  // on become zeros.
  __device__ void fetch(int part, const Tensor& source, int64_t first_row, int rows, int head, int dim, int col) const {
    const T* own = at<T>(source, first_row + own_row(0), head * dim + col + own_pack() * kPack);
#pragma unroll
    for (int i = 0; i < kGroupPasses; ++i, own += kPassRows * source.stride) {
      fetch_pack(own_place(part * kGroupPasses + i), own, is_own(part * kGroupPasses + i, rows, dim - col));
    }
  }

  // Starts products = (the group's rows of `left`) * this'.
  __device__ void multiply_with(const Boxes<T, kTile, Dim>& left, int group, Sums (&products)[Rows / kFragment]) const {
    const uint64_t own = describe(left.address + group * kGroupRows * kRowBytes, kRowBytes, 0);
    const uint64_t right = describe(address, kRowBytes, 0);
    begin_products(products);
    multiply<T>(products, own, right);
#pragma unroll
    for (int byte = 2 * kFragment; byte < 2 * Dim; byte += 2 * kFragment) {
      multiply_add<T, false>(products, moved(own, byte / kRowBytes * left.kBoxBytes + byte % kRowBytes),
                             moved(right, byte / kRowBytes * kBoxBytes + byte % kRowBytes));
    }
    commit_products();
  }

  // Starts sums += weights * this.
  __device__ void add_weighted(const Left (&weights)[Rows / kFragment], Sums (&sums)[Dim / kFragment]) const {
    const uint64_t right = describe(address, kRowBytes, kBoxBytes);
    begin_products(sums);
#pragma unroll
    for (int n = 0; n < Rows / kFragment; ++n) {
      multiply_add<T, true>(sums, weights[n], moved(right, n * kFragment * kRowBytes));
    }
    commit_products();
  }
};

template <class T, int Parts>
__device__ void round_all(const Sums (&sums)[Parts], Left (&rounded)[Parts]) {
#pragma unroll
  for (int n = 0; n < Parts; ++n) rounded[n] = sums[n].template rounded<T>();
}

// Writes the first `rows` of a warp's results. Each lane says where row lane % 16 starts.
template <class T, int Parts>
__device__ void write_rows(uint32_t passage, const Sums (&sums)[Parts], float factor, T* own_start, int rows, int dim) {
  constexpr int kBoxParts = kBoxPacks / 2;
#pragma unroll
  for (int box = 0; box < Parts / kBoxParts; ++box) {
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kBoxParts; ++n) {
      Sums part = sums[box * kBoxParts + n];
      for (float& value : part.values) value *= factor;
      put_fragment(passage + swizzled<kRowBytes>(lane_index() % kFragment, 2 * n + lane_index() / kFragment),
                   part.template rounded<T>());
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kFragment; first += kWarp / kBoxPacks) {
      const int row = first + lane_index() / kBoxPacks;
      const int pack = box * kBoxPacks + lane_index() % kBoxPacks;
      auto* start = reinterpret_cast<uint4*>(__shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_start), row));
      const uint4 values = pack_at(passage + swizzled<kRowBytes>(row, pack % kBoxPacks));
      if (row < rows && pack * kPack < dim) start[pack] = values;
    }
  }
}

}  // namespace ferrule::cuda::groups
