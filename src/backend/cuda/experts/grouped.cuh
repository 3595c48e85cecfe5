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
  int weight_row = 0;  // where its matrix starts
  int first = 0;
  int count = 0;
};

// None if the expert is not there.
__device__ inline Rows rows_of(const Call& call, int expert) {
  const int slot = source_row(call.slots, expert);
  const int first = int_at(call.offsets, expert);
  return {slot * static_cast<int>(call.expert_rows), first, slot < 0 ? 0 : int_at(call.offsets, expert + 1) - first};
}

template <int N, class T>
__device__ void finish(const Call& call, int row, int col, Floats<N> sums) {
  const auto old = call.accumulate ? load<T, N>(call.c, row, col) : Floats<N>{};
  for (int i = 0; i < N; ++i) sums[i] = call.alpha * sums[i] + old[i];
  store<T>(call.c, row, col, sums);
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

TileList list_tiles(Context& context, const Call& call, int tile_rows);

// These take calls of a 16-bit type whose tensors are packed.
bool suits_few_rows(const Call& call);
// The calls differ only in their weights' addresses and in c.
void multiply_few_rows(Context& context, std::span<const Call> calls);
void multiply_on_hopper(Context& context, const Call& call);

struct Plan {
  Call call;
  quantized::Strips strips;  // if the weights have a decoder
  TileList list;
};

// The call as the decoders see it.
inline kernel::Matmul as_matmul(const Call& call) {
  return {.a = call.a, .transpose_b = call.transpose_b, .quantized_b = call.b};
}

inline quantized::Strips strips_of(const Context& context, const Call& call) {
  return quantized::has_decoder(as_matmul(call)) ? quantized::strips_of(context, call.b) : quantized::Strips{};
}

// A stage of weights in shared memory, as values. fetch() starts to fill it, and read() gives 16 outputs' factors.
// The block must have called list_elements().
template <class T>
union ValueStage {
  using Type = T;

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

// The same for weights that stay codes until they are read.
template <class Decoder>
struct CodeStage {
  using Type = typename Decoder::Type;
  static constexpr int kStrips = kDepth / kPack / Decoder::kPacks;
  static constexpr int kStripsAhead = 8;

  // Nothing narrower than a word can be fetched. So this is the word that ends in a scale or bias, then zeros.
  struct Number {
    uint32_t word;
    uint32_t shift;

    __device__ void fetch(const std::byte* plane, uint32_t index) {
      constexpr uint32_t kBytes = sizeof(typename Decoder::Scale);
      const std::byte* address = plane + size_t{index} * kBytes;
      const uint32_t before = reinterpret_cast<uintptr_t>(address) % sizeof(word);
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&word)), "l"(address - before),
                   "r"(before + kBytes)
                   : "memory");
      shift = 8 * before;
    }
    __device__ uint32_t bits() const { return word >> shift; }
  };
  struct alignas(16) Scaling {
    Number scale;
    Number bias;
  };

  uint4 codes[kStrips][kOutputs];
  Scaling scalings[kStrips][kOutputs];

  __device__ void fetch(const Plan& plan, int weight_row, int output, int term) {
    const quantized::Strips& strips = plan.strips;
    const int strip = threadIdx.x % kStrips;
    const int col = term / kDepth * kStrips + strip;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const int own = (i * kFeeders + threadIdx.x) / kStrips;
      const int row = weight_row + min(output + own, static_cast<int>(plan.call.c.cols) - 1);
      const uint32_t index = quantized::strip_index(strips, row, col);
      fetch_pack(shared_address(&codes[strip][own]), strips.codes + index, true);
      scalings[strip][own].scale.fetch(strips.scales, index >> strips.group_shift);
      if constexpr (Decoder::kAffine) scalings[strip][own].bias.fetch(strips.biases, index >> strips.group_shift);
      if (col % 4 == 0) prefetch(strips.codes + quantized::strip_index(strips, row, col + kStripsAhead));
    }
  }

  __device__ void read(const Plan& plan, int output, Left (&factors)[kDepthParts]) const {
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int strip = i / 2;
      const int row = output + Sums::row_of_half(i % 2);
      const Scaling scaling = scalings[strip][row];
      const Decoder decoder({codes[strip][row], scaling.scale.bits(), Decoder::kAffine ? scaling.bias.bits() : 0},
                            plan.strips.scale_type);
#pragma unroll
      for (int pack = 0; pack < Decoder::kPacks; ++pack) {
        const int place = strip * Decoder::kPacks + pack;
        factors[place / 2].pairs[place % 2 * 2 + i % 2] = decoder.neighbours(pack, lane_index() % 4);
      }
    }
  }
};

// Calls `body` with the std::type_identity of the stage that suits the weights.
template <class Body>
void with_stage(const Call& call, Body body) {
  if (!quantized::has_decoder(as_matmul(call))) {
    return with_half(call.a.dtype, [&]<class T>(T) { body(std::type_identity<ValueStage<T>>{}); });
  }
  quantized::with_decoder(as_matmul(call), [&]<class Decoder>(std::type_identity<Decoder>) {
    body(std::type_identity<CodeStage<Decoder>>{});
  });
}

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
    finish<kPack, T>(call, tile.first + row + own_row, output + col, load<kPack>(&sums[own_row][col]));
  }
};

}  // namespace ferrule::cuda::grouped
