#include "backend/cuda/experts/grouped.cuh"

// With a few rows for each expert, a product takes as long as reading those experts that have any. A block makes 16
// outputs of one expert, and its warps share the terms. Weights go straight to registers, strip by strip.
namespace ferrule::cuda::grouped {
namespace {

using quantized::kSpanStrips;
using quantized::kTileTokens;
using quantized::Strip;

constexpr int kMaxWarps = 16;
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
    few_rows_kernel(const __grid_constant__ Products products, int steps) {
  using T = typename Decoder::Type;
  constexpr int kSpans = kStepSpans<Decoder>;
  __shared__ float of_warp[kMaxWarps][kTileTokens][kFragment + 4];
  const Product& product = products.list[blockIdx.z];
  const Call& call = product.call;
  if constexpr (std::is_same_v<Decoder, DecodedValues<T>>) quantized::list_elements(call.b.format);
  begin_kernel();
  const Rows rows = rows_of_block(call);
  const int first_output = blockIdx.x * kFragment;
  if (threadIdx.x == 0 && call.bias.data != nullptr) prefetch(at<T>(call.bias, rows.expert, first_output));
  const int lane_row = lane_index() / kSpanStrips;
  const int warps = blockDim.x / kWarp;
  const auto terms = static_cast<int>(call.a.cols);
  for (int first = 0; first < rows.count; first += kTileTokens) {
    const int tokens = min(rows.count - first, int{kTileTokens});
    // Lanes past the last token repeat it, and their sums are dropped.
    const T* input = at<T>(call.a, source_row(call.a_rows, rows.first + first + min(lane_row, tokens - 1)));
    float sums[4] = {};
#pragma unroll 1
    for (int step = warp_index(); step < steps; step += warps) {
      const auto strip_of = [&](int span) { return (step * kSpans + span) * kSpanStrips + lane_index() % kSpanStrips; };
      Strip strips[kSpans][2];
#pragma unroll
      for (int i = 0; i < 2 * kSpans; ++i) {
        const int output = min(first_output + Sums::row_of_half(i % 2), static_cast<int>(call.c.cols) - 1);
        strips[i / 2][i % 2] = read<Decoder>(product, rows.weight_row + output, strip_of(i / 2));
      }
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const auto upper = decoder_of<Decoder>(strips[span][0], call.b.format);
        const auto lower = decoder_of<Decoder>(strips[span][1], call.b.format);
#pragma unroll
        for (int pack = 0; pack < Decoder::kPacks; ++pack) {
          const int col = (strip_of(span) * Decoder::kPacks + pack) * kPack;
          const uint4 x = col < terms ? *reinterpret_cast<const uint4*>(input + col) : uint4{};
          quantized::Factors(upper, lower, pack).multiply_add(sums, Decoder::arranged(x));
        }
      }
    }
    if (first > 0) __syncthreads();
    for (int i = 0; i < 4; ++i) of_warp[warp_index()][Sums::col(i)][Sums::row(i)] = sums[i];
    __syncthreads();
    for (int i = threadIdx.x; i < tokens * kFragment; i += blockDim.x) {
      float sum = 0;
      for (int warp = 0; warp < warps; ++warp) sum += of_warp[warp][i / kFragment][i % kFragment];
      const int output = first_output + i % kFragment;
      if (output < call.c.cols) finish<1, T>(call, rows, first + i / kFragment, output, {sum});
    }
  }
}

}  // namespace

bool suits_few_rows(const Call& call) {
  return call.transpose_b && call.c.rows > 0 && call.c.rows <= kMostRowsEach * experts_of(call);
}

void multiply_few_rows(Context& context, Calls calls) {
  const Products products = products_of(context, calls);
  const Call& call = calls.front();
  const dim3 grid = blocks(ceil_div<int64_t>(call.c.cols, kFragment), std::min<int64_t>(call.c.rows, experts_of(call)),
                           std::ssize(calls));
  const auto multiply = [&]<class Decoder>(std::type_identity<Decoder>) {
    const int steps = ceil_div<int>(call.a.cols, kStepSpans<Decoder> * kSpanStrips * Decoder::kPacks * kPack);
    const int warps = ceil_div(steps, ceil_div(steps, kMaxWarps));
    launch(context, few_rows_kernel<Decoder>, {grid, warps * kWarp}, products, steps);
  };
  if (has_decoder(call)) return quantized::with_decoder(as_matmul(call), multiply);
  with_half(call.a.dtype, [&]<class T>(T) {
    call.b.format.quantized() ? multiply(std::type_identity<DecodedValues<T>>{})
                              : multiply(std::type_identity<Values<T>>{});
  });
}

}  // namespace ferrule::cuda::grouped
