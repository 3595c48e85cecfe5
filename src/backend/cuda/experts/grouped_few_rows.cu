#include "backend/cuda/experts/grouped.cuh"

// With a few rows for each expert, a product takes as long as reading those experts that have any. A block walks
// some outputs of one expert, 16 at a time, and its warps share the terms. Weights go straight to registers, one step
// ahead.
namespace ferrule::cuda::grouped {
namespace {

using quantized::kSpanStrips;
using quantized::kTileTokens;
using quantized::Strip;

constexpr int kMaxWarps = 16;
constexpr int kResidentWarps = 32;
// Blocks take so many tiles of 16 outputs, or up to twice as many if all of them are then resident at once.
constexpr int kBlockTiles = 4;
constexpr int kMostRowsEach = 4;  // on average

// The decoder of a strip that holds one pack of values.
template <class T>
struct Values {
  using Type = T;
  static constexpr int kPacks = 1;

  uint4 values;

  __device__ Values(const Strip& strip, DType) : values(strip.codes) {}
  __device__ static uint4 arranged(const uint4& pack) { return pack; }
  __device__ uint32_t pair(int, int i) const { return quantized::word_of(values, i); }
};

// The same for formats without a decoder of their own, whose strips hold one pack of codes.
template <class T>
struct DecodedValues : Values<T> {
  __device__ DecodedValues(const Strip& strip, const WeightFormat& format)
      : Values<T>(
            {quantized::pack_of<T>(format, uint64_t{strip.codes.y} << 32 | strip.codes.x, {strip.scale, strip.bias})},
            format.dtype) {}
};

template <class Decoder>
constexpr int kStepSpans = std::is_same_v<Decoder, Values<typename Decoder::Type>> ? 4 : 2;

// Whether a block takes several tiles, and reads a step ahead. Values leave no registers for that, and gain nothing.
template <class Decoder>
constexpr bool kWalks = !std::is_base_of_v<Values<typename Decoder::Type>, Decoder>;

// Past the end of the row it repeats the last strip.
template <class Decoder>
__device__ Strip read(const Product& product, int row, int strip) {
  using T = typename Decoder::Type;
  const WeightMatrix& matrix = product.call.b;
  const int col = min(strip * kPack, static_cast<int>(matrix.cols) - kPack);
  if constexpr (std::is_same_v<Decoder, Values<T>>) {
    return {__ldcs(reinterpret_cast<const uint4*>(at<T>(matrix.codes, row, col)))};
  } else if constexpr (std::is_same_v<Decoder, DecodedValues<T>>) {
    const uint64_t codes = quantized::codes_at(matrix, row, col);
    const uint2 scaling = quantized::stored_scaling_at(matrix, row, col);
    return {{static_cast<uint32_t>(codes), static_cast<uint32_t>(codes >> 32)}, scaling.x, scaling.y};
  } else {
    return quantized::read_strip<Decoder>(product.strips, row, strip);
  }
}

template <class Decoder>
__device__ Decoder decoder_of(const Strip& strip, const WeightFormat& format) {
  if constexpr (std::is_same_v<Decoder, DecodedValues<typename Decoder::Type>>) {
    return {strip, format};
  } else {
    return {strip, format.dtype};
  }
}

// With fewer rows than experts, an expert's blocks are those of its first row.
__device__ Rows rows_of_block(const Call& call) {
  if (call.c.rows >= experts_of(call)) return rows_of(call, blockIdx.y);
  int earlier = 0;
#pragma unroll 4
  for (int e = lane_index(); e < experts_of(call); e += kWarp)
    earlier += int_at(call.offsets, e + 1) <= blockIdx.y ? 1 : 0;
  earlier = __reduce_add_sync(kAllLanes, earlier);
  const Rows rows = rows_of(call, min(earlier, experts_of(call) - 1));
  return rows.first == blockIdx.y ? rows : Rows{};
}

template <class Decoder>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 2)
    few_rows_kernel(const __grid_constant__ Products products, int steps, int block_outputs) {
  using T = typename Decoder::Type;
  constexpr int kSpans = kStepSpans<Decoder>;
  __shared__ float of_warp[kMaxWarps][kTileTokens][kFragment + 4];
  const Product& product = products.list[blockIdx.z];
  const Call& call = product.call;
  if constexpr (std::is_same_v<Decoder, DecodedValues<T>>) quantized::list_elements(call.b.format);
  begin_kernel();
  const Rows rows = rows_of_block(call);
  const int first_output = blockIdx.x * block_outputs;
  const int end = min(first_output + block_outputs, static_cast<int>(call.c.cols));
  const int lane_row = lane_index() / kSpanStrips;
  const int warps = blockDim.x / kWarp;
  const auto terms = static_cast<int>(call.a.cols);
  const auto strip_of = [&](int step, int span) {
    return (step * kSpans + span) * kSpanStrips + lane_index() % kSpanStrips;
  };
  for (int first = 0; first < rows.count; first += kTileTokens) {
    Strip strips[kSpans][2];
    const auto read_span = [&](int tile, int step, int span) {
      for (int half = 0; half < 2; ++half) {
        const int output = min(tile + Sums::row_of_half(half), end - 1);
        strips[span][half] = read<Decoder>(product, rows.weight_row + output, strip_of(step, span));
      }
    };
    const auto read_step = [&](int tile, int step) {
#pragma unroll
      for (int span = 0; span < kSpans; ++span) read_span(tile, step, span);
    };
    if constexpr (kWalks<Decoder>) read_step(first_output, warp_index());
    if (const int output = first_output + threadIdx.x * kFragment; call.bias.data != nullptr && output < end) {
      prefetch(at<T>(call.bias, rows.expert, output));
    }
    const int tokens = min(rows.count - first, int{kTileTokens});
    // Lanes past the last token repeat it, and their sums are dropped.
    const T* input = at<T>(call.a, source_row(call.a_rows, rows.first + first + min(lane_row, tokens - 1)));
#pragma unroll 1
    for (int tile = first_output; tile < end; tile += kFragment) {
      float sums[4] = {};
#pragma unroll 1
      for (int step = warp_index(); step < steps; step += warps) {
        if constexpr (!kWalks<Decoder>) read_step(tile, step);
        const bool is_last = step + warps >= steps;
        const int next_tile = is_last ? tile + kFragment : tile;
#pragma unroll
        for (int span = 0; span < kSpans; ++span) {
          const auto upper = decoder_of<Decoder>(strips[span][0], call.b.format);
          const auto lower = decoder_of<Decoder>(strips[span][1], call.b.format);
#pragma unroll
          for (int pack = 0; pack < Decoder::kPacks; ++pack) {
            const int col = (strip_of(step, span) * Decoder::kPacks + pack) * kPack;
            const uint4 x = col < terms ? *reinterpret_cast<const uint4*>(input + col) : uint4{};
            quantized::Factors(upper, lower, pack).multiply_add(sums, Decoder::arranged(x));
          }
          if (kWalks<Decoder> && next_tile < end) read_span(next_tile, is_last ? warp_index() : step + warps, span);
        }
      }
      if (first > 0 || tile > first_output) __syncthreads();
      for (int i = 0; i < 4; ++i) of_warp[warp_index()][Sums::col(i)][Sums::row(i)] = sums[i];
      __syncthreads();
#pragma unroll 1
      for (int i = threadIdx.x; i < tokens * kFragment; i += blockDim.x) {
        float sum = 0;
        for (int warp = 0; warp < warps; ++warp) sum += of_warp[warp][i / kFragment][i % kFragment];
        if (const int output = tile + i % kFragment; output < end)
          finish<1, T>(call, rows, first + i / kFragment, output, {sum});
      }
      if constexpr (!kWalks<Decoder>) break;
    }
  }
}

}  // namespace

bool suits_few_rows(const Gpu& gpu, const Call& call) {
  // On an H100, wgmma is quicker for codes as soon as most experts have a row.
  const int most = gpu.hopper && has_decoder(call) ? experts_of(call) - 1 : kMostRowsEach * experts_of(call);
  return call.transpose_b && call.c.rows > 0 && call.c.rows <= most;
}

void multiply_few_rows(Context& context, Calls calls) {
  const Products products = products_of(context, calls);
  const Call& call = calls.front();
  const auto tiles = ceil_div<int64_t>(call.c.cols, kFragment);
  const auto experts = std::min<int64_t>(call.c.rows, experts_of(call));
  const auto multiply = [&]<class Decoder>(std::type_identity<Decoder>) {
    const int steps = ceil_div<int>(call.a.cols, kStepSpans<Decoder> * kSpanStrips * Decoder::kPacks * kPack);
    const int warps = ceil_div(steps, ceil_div(steps, kMaxWarps));
    const int64_t resident = kResidentWarps / warps * context.gpu.multiprocessors;
    const int64_t in_one_wave = ceil_div(tiles, std::max<int64_t>(resident / (experts * products.count), 1));
    const int64_t block_tiles = !kWalks<Decoder> ? 1 : in_one_wave <= 2 * kBlockTiles ? in_one_wave : kBlockTiles;
    launch(context, few_rows_kernel<Decoder>,
           {blocks(ceil_div(tiles, block_tiles), experts, products.count), warps * kWarp}, products, steps,
           static_cast<int>(block_tiles * kFragment));
  };
  if (has_decoder(call)) return quantized::with_decoder(as_matmul(call), multiply);
  with_half(call.a.dtype, [&]<class T>(T) {
    call.b.format.quantized() ? multiply(std::type_identity<DecodedValues<T>>{})
                              : multiply(std::type_identity<Values<T>>{});
  });
}

}  // namespace ferrule::cuda::grouped
