#include "backend/cuda/matmul/quantized.h"
#include "backend/cuda/matmul/quantized_packs.cuh"

// Decoding any format to memory.
namespace ferrule::cuda::quantized {
namespace {

constexpr int kWarps = 8;
constexpr int kLanePacks = 4;
constexpr int kSmallestGroup = 16;
constexpr int kWarpCols = kWarp * kLanePacks * kPack;

// Products with many tokens need large tiles to fill the GPU. With few, a small tile stays in the L2 cache.
constexpr size_t kTokensOfLargestTile = 1024;
constexpr size_t kMinTileBytes = size_t{16} << 20;
constexpr size_t kLargestTileBytes = size_t{256} << 20;
// Wide models get more, since LoRA joins a GEMM only if its matrix is decoded whole. This many squares of the narrower
// side hold the gate and up projections of an MLP that is four times as wide as its model.
constexpr size_t kSquaresOfLargestTile = 8;
constexpr int64_t kTileStep = 64;

struct Decode {
  WeightMatrix matrix;
  Tensor indices;
  uint32_t first_col = 0;
  Tensor out;
};

// A warp decodes kWarpCols of one row. With Bits, codes and values lie in whole, aligned packs; 0 serves any call.
template <class T, int Bits>
__global__ void __launch_bounds__(kWarps* kWarp) decode_kernel(Decode call, bool is_packed) {
  const WeightMatrix& matrix = call.matrix;
  const WeightFormat& format = matrix.format;
  const int bits = Bits != 0 ? Bits : format.bits;
  __shared__ float2 scales_and_biases[kWarps][kWarpCols / kSmallestGroup + 1];
  list_elements(format);
  begin_kernel();

  const auto cols = static_cast<uint32_t>(call.out.cols);
  const uint32_t row_warps = ceil_div<uint32_t>(cols, kWarpCols);
  const uint32_t warp = blockIdx.x * kWarps + warp_index();
  const int64_t row = warp / row_warps;
  if (row >= call.out.rows) return;
  const uint32_t first = warp % row_warps * kWarpCols;
  const uint32_t last = min(first + kWarpCols, cols) - 1;
  const int64_t index = call.indices.data != nullptr ? int_at(call.indices, row) : row;
  const int64_t source = max(index, int64_t{0});
  const auto col_of = [&](int pack) { return first + (pack * kWarp + lane_index()) * kPack; };

  // All loads start before the first is needed.
  uint64_t codes[kLanePacks];
#pragma unroll
  for (int pack = 0; pack < kLanePacks; ++pack) {
    const uint32_t byte = (call.first_col + min(col_of(pack), last)) / kPack * bits;
    const int left = static_cast<int>(matrix.codes.cols - byte);
    codes[pack] = read_codes<Bits>(at<uint8_t>(matrix.codes, source, byte), min(bits, left));
  }
  const int group_shift = __ffs(format.group) - 1;
  const auto group_of = [&](uint32_t col) { return (call.first_col + col) >> group_shift; };
  float2* groups = scales_and_biases[warp_index()];
#pragma unroll 1
  for (uint32_t group = group_of(first) + lane_index(); group <= group_of(last); group += kWarp) {
    groups[group - group_of(first)] = scaling_at(matrix, source, group << group_shift);
  }
  __syncwarp();

#pragma unroll
  for (int pack = 0; pack < kLanePacks; ++pack) {
    const uint32_t col = col_of(pack);
    if (col > last) return;
    const auto [scale, bias] = groups[group_of(col) - group_of(first)];
    const auto values = index >= 0 ? weights_of(codes[pack], bits, scale, bias) : Floats<kPack>{};
    T* target = at<T>(call.out, row, col);
    if (Bits != 0 || is_packed) {
      store(target, values);
    } else {
      for (int i = 0; i < kPack; ++i) {
        if (col + i < cols) target[i] = static_cast<T>(values[i]);
      }
    }
  }
}

Tensor tile_at(std::byte* memory, DType dtype, int64_t rows, int64_t cols) {
  return {memory, dtype, rows, cols, round_up<int64_t>(cols, kPack)};
}

// A tile is the part of b that some columns of c need, so that no sum is ever split.
size_t bytes_for(const kernel::Matmul& call, int64_t outputs) {
  const int64_t rows = call.transpose_b ? outputs : call.a.cols;
  const int64_t cols = call.transpose_b ? call.a.cols : outputs;
  return rows * round_up<int64_t>(cols, kPack) * size_of(call.a.dtype);
}

}  // namespace

void decode_rows(Context& context, const WeightMatrix& matrix, const Tensor& indices, int64_t first_col,
                 const Tensor& out) {
  const Decode call{matrix, indices, static_cast<uint32_t>(first_col), out};
  const bool is_packed = packed(out);
  const Tensor& codes = matrix.codes;
  const int bits = matrix.format.bits;
  const bool has_words = is_packed && reinterpret_cast<uintptr_t>(codes.data) % bits == 0 && codes.stride % bits == 0;
  const int64_t warps = out.rows * ceil_div<int64_t>(out.cols, kWarpCols);
  with_float(out.dtype, [&]<class T>(T) {
    auto* kernel = decode_kernel<T, 0>;
    if (has_words && bits == 4) kernel = decode_kernel<T, 4>;
    if (has_words && bits == 8) kernel = decode_kernel<T, 8>;
    launch(context, kernel, {blocks(ceil_div<int64_t>(warps, kWarps)), kWarps * kWarp}, call, is_packed);
  });
}

size_t tile_bytes(const kernel::Matmul& call) {
  const auto side = static_cast<size_t>(std::min(call.a.cols, call.c.cols));
  const size_t largest = std::max(kLargestTileBytes, kSquaresOfLargestTile * side * side * size_of(DType::BF16));
  const size_t limit = std::clamp(call.a.rows * (largest / kTokensOfLargestTile), kMinTileBytes, largest);
  return std::min(bytes_for(call, call.c.cols), std::max(limit, bytes_for(call, kTileStep)));
}

void multiply_by_tiles(Context& context, const kernel::Matmul& call) {
  const size_t bytes = tile_bytes(call);
  const int64_t outputs = call.c.cols;
  const int64_t widest = bytes_for(call, outputs) <= bytes ? outputs : bytes / bytes_for(call, kTileStep) * kTileStep;
  // Even tiles, since a narrow one would leave most of the GPU idle.
  const int64_t step = round_up(ceil_div(outputs, ceil_div(outputs, widest)), kTileStep);
  for (int64_t first = 0; first < outputs; first += step) {
    const int64_t length = std::min(step, outputs - first);
    const WeightMatrix part = call.transpose_b ? call.quantized_b.row_range(first, length) : call.quantized_b;
    const int64_t cols = call.transpose_b ? part.cols : length;
    kernel::Matmul product = call;
    product.quantized_b = {};
    product.b = tile_at(context.scratch.data() + kProductScratchBytes, call.a.dtype, part.rows(), cols);
    product.c = call.c.col_range(first, length);
    if (call.bias) product.bias = call.bias.col_range(first, length);
    decode_rows(context, part, {}, call.transpose_b ? 0 : first, product.b);
    enqueue(context, product);
  }
}

Tensor whole_tile(const Context& context, const kernel::Matmul& call) {
  if (bytes_for(call, call.c.cols) > tile_bytes(call)) return {};
  return tile_at(context.scratch.data(), call.a.dtype, call.quantized_b.rows(), call.quantized_b.cols);
}

}  // namespace ferrule::cuda::quantized
