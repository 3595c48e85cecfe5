#pragma once

#include "backend/cuda/matmul/quantized_packs.cuh"
#include "backend/cuda/matmul/quantized_strips.cuh"

// What the products of experts share. The weights are always the left factor: they can then be decoded in registers,
// and the right one can be as narrow as an expert has rows.
namespace ferrule::cuda::grouped {

using Call = kernel::GroupedMatmul;

constexpr int kOutputs = 128;  // of a tile
constexpr int kDepth = 64;     // terms in a stage
constexpr int kDepthParts = kDepth / kFragment;
constexpr int kFeeders = 128;  // the block's first threads fill its stages

__host__ __device__ inline int experts_of(const Call& call) { return static_cast<int>(call.offsets.cols) - 1; }

// The row of a tensor that stands for a sorted row.
__device__ inline int source_row(const Tensor& rows, int row) { return rows.data != nullptr ? int_at(rows, row) : row; }

// Some sorted rows of one expert.
struct Rows {
  int expert = 0;
  int weight_row = 0;  // where its matrix starts
  int first = 0;
  int count = 0;
};

// None if the expert is not there.
__device__ inline Rows rows_of(const Call& call, int expert) {
  const int slot = source_row(call.slots, expert);
  const int first = int_at(call.offsets, expert);
  return {expert, slot * static_cast<int>(call.expert_rows), first,
          slot < 0 ? 0 : int_at(call.offsets, expert + 1) - first};
}

// `row` counts within `rows`.
template <int N, class T>
__device__ void finish(const Call& call, const Rows& rows, int row, int col, Floats<N> sums) {
  const auto bias = call.bias.data != nullptr ? load<T, N>(call.bias, rows.expert, col) : Floats<N>{};
  const auto old = call.accumulate ? load<T, N>(call.c, rows.first + row, col) : Floats<N>{};
  for (int i = 0; i < N; ++i) sums[i] = fmaf(call.alpha, sums[i], bias[i]) + old[i];
  store<T>(call.c, rows.first + row, col, sums);
}

// The experts' rows, cut into tiles. It lies in scratch.
struct TileList {
  struct Counts {
    int tiles;
    int drawn;  // starts at 0, for blocks that draw their work
  };

  Counts* counts;
  Rows* tiles;
  int most;  // a bound on the tiles, which the host knows
};

// An expert's tiles are about equally high, in steps of `row_step`.
TileList list_tiles(Context& context, const Call& call, int tile_rows, int row_step);
size_t list_bytes(const Call& call);

// The call as the decoders see it.
inline kernel::Matmul as_matmul(const Call& call) {
  return {.a = call.a, .transpose_b = call.transpose_b, .quantized_b = call.b};
}

inline bool has_decoder(const Call& call) { return quantized::has_decoder(as_matmul(call)); }

// One call, or two that differ only in their weights' addresses, bias and c, as the gate and up projections do.
using Calls = std::span<const Call>;

struct Product {
  Call call;
  quantized::Strips strips;  // if the weights have a decoder
};

struct Products {
  Product list[2];
  int count = 0;
};

inline Products products_of(const Context& context, Calls calls) {
  Products products;
  for (const Call& call : calls) {
    products.list[products.count++] = {call,
                                       has_decoder(call) ? quantized::strips_of(context, call.b) : quantized::Strips{}};
  }
  return products;
}

// All of these take calls of a 16-bit type whose tensors are packed.
bool suits_few_rows(const Gpu& gpu, const Call& call);
void multiply_few_rows(Context& context, Calls calls);

// For weights with a decoder. A `producer` of the calls' input is done too, if it is present.
void multiply_codes(Context& context, Calls calls, const kernel::Activate& producer = {});
size_t arranged_bytes(const Call& call);
// `arranged` has the sorted rows of a, in whole spans whose terms are in the decoder's order.
void multiply_codes_on_hopper(Context& context, Calls calls, const Tensor& arranged);

// Without `transpose_b`. Returns false and does nothing if the call does not suit the kernel.
bool multiply_codes_backward_on_hopper(Context& context, const Call& call);

// For other weights, which pass through a ValueStage.
void multiply_values_on_hopper(Context& context, const Call& call);

struct Plan {
  Call call;
  TileList list;
};

// A stage of weights in shared memory, as values. fetch() starts to fill it, and read() gives 16 outputs' factors.
// The block must have called list_elements().
template <class T>
union ValueStage {
  Tile<T, kOutputs, kDepth> by_output;
  Tile<T, kDepth, kOutputs> by_term;

  __device__ void fetch(const Plan& plan, int weight_row, int output, int term) {
    const Call& call = plan.call;
    const int outputs = static_cast<int>(call.c.cols) - output;
    const int terms = static_cast<int>(call.a.cols) - term;
    call.transpose_b ? fill(by_output, call.b, weight_row + output, term, outputs, terms)
                     : fill(by_term, call.b, weight_row + term, output, terms, outputs);
  }

  __device__ void read(const Plan& plan, int output, Left (&factors)[kDepthParts]) const {
#pragma unroll
    for (int k = 0; k < kDepthParts; ++k) {
      factors[k] = plan.call.transpose_b ? by_output.left(output, k * kFragment)
                                         : by_term.left_transposed(k * kFragment, output);
    }
  }

 private:
  template <int TileRows, int Cols>
  __device__ static void fill(Tile<T, TileRows, Cols>& tile, const WeightMatrix& matrix, int first_row, int first_col,
                              int rows, int cols) {
    if (!matrix.format.quantized()) {
      return tile.template fetch<kFeeders>(at<T>(matrix.codes, first_row, first_col), matrix.codes.stride, rows, cols);
    }
    // Places past an edge read what lies at the edge, so that all loads can start at once.
    constexpr int kPassRows = kFeeders / (Cols / kPack);
    constexpr int kLoads = TileRows / kPassRows;
    const int col = threadIdx.x % (Cols / kPack) * kPack;
    const int source_col = first_col + min(col, cols - kPack);
    const int row = threadIdx.x / (Cols / kPack);
    uint64_t codes[kLoads];
    uint2 scalings[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int source = first_row + min(row + i * kPassRows, rows - 1);
      codes[i] = quantized::codes_at(matrix, source, source_col);
      scalings[i] = quantized::stored_scaling_at(matrix, source, source_col);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const uint4 values = quantized::pack_of<T>(matrix.format, codes[i], scalings[i]);
      *reinterpret_cast<uint4*>(&tile.values[row + i * kPassRows][col]) =
          row + i * kPassRows < rows && col < cols ? values : uint4{};
    }
  }
};

// Through which a warp turns its sums, so that each lane can write a pack. The gap keeps rows in different banks.
struct alignas(16) Passage {
  float sums[kFragment][kFragment + 4];

  // The fragment has 16 outputs for rows, and for columns the tile's rows from `row` on.
  template <class T>
  __device__ void write(const Call& call, const Rows& tile, int row, int output, const Sums& fragment) {
    __syncwarp();
    for (int i = 0; i < Sums::kCount; ++i) sums[Sums::col(i)][Sums::row(i)] = fragment[i];
    __syncwarp();
    const int own_row = lane_index() / 2;
    const int col = lane_index() % 2 * kPack;
    if (row + own_row >= tile.count || output + col >= call.c.cols) return;
    finish<kPack, T>(call, tile, row + own_row, output + col, load<kPack>(&sums[own_row][col]));
  }
};

}  // namespace ferrule::cuda::grouped
