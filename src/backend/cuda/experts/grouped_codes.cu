#include "backend/cuda/activations.cuh"
#include "backend/cuda/experts/grouped.cuh"

// A grouped GEMM whose quantized weights are decoded in registers. Decoding is cheapest in an order of the decoder's
// own, so a first kernel gathers the input into scratch with its terms in that order.
namespace ferrule::cuda::grouped {
namespace {

using quantized::kSpanStrips;

constexpr int kLongestSpan = 128;  // in terms
constexpr int kArrangers = 256;
constexpr int kTileRows = 64;
constexpr int kWarps = 4;
constexpr int kWarpParts = kOutputs / kWarps / kFragment;

template <class Decoder>
constexpr int kSpanTerms = kSpanStrips * Decoder::kPacks * kPack;

// Of the 4 x 4 words that four neighbouring lanes hold.
__device__ uint4 transposed(uint4 words) {
  const auto swap = [](uint32_t& early, uint32_t& late, int distance) {
    const bool is_late = (lane_index() & distance) != 0;
    const uint32_t other = __shfl_xor_sync(kAllLanes, is_late ? early : late, distance);
    early = is_late ? other : early;
    late = is_late ? late : other;
  };
  swap(words.x, words.y, 1);
  swap(words.z, words.w, 1);
  swap(words.x, words.z, 2);
  swap(words.y, words.w, 2);
  return words;
}

// Lane q of a left factor holds pair q of each pack of terms. So pack 4p + i of an arranged span has, from each of the
// span's four strips, the terms that meet Decoder::pair(p, i). Past a row's end they are zeros.
template <class Decoder>
__global__ void __launch_bounds__(kArrangers)
    arrange_kernel(Tensor a, Tensor a_rows, kernel::Activate producer, Tensor arranged) {
  using T = typename Decoder::Type;
  constexpr int kSpanPacks = kSpanTerms<Decoder> / kPack;
  begin_kernel();
  const int row = blockIdx.x;
  const int source = source_row(a_rows, row);
  const auto packs = static_cast<int>(arranged.cols / kPack);
  for (int place = threadIdx.x; place - lane_index() < packs; place += blockDim.x) {
    const int in_span = place % kSpanPacks;
    const int col = (place - in_span + in_span % kSpanStrips * Decoder::kPacks + in_span / kSpanStrips) * kPack;
    uint4 values{};
    if (col < a.cols && producer.out.data == nullptr) {
      values = *reinterpret_cast<const uint4*>(at<T>(a, source, col));
    } else if (col < a.cols) {
      const auto x = activated<T, kPack>(producer, row, col);
      values = {pair_of<T>(x[0], x[1]), pair_of<T>(x[2], x[3]), pair_of<T>(x[4], x[5]), pair_of<T>(x[6], x[7])};
      *reinterpret_cast<uint4*>(at<T>(a, row, col)) = values;
    }
    values = transposed(Decoder::arranged(values));
    if (place < packs) *reinterpret_cast<uint4*>(at<T>(arranged, row, place * kPack)) = values;
  }
}

template <class Decoder>
union Shared {
  Tile<typename Decoder::Type, kTileRows, kSpanTerms<Decoder>> inputs[2];
  Passage passages[kWarps];
};

// The input passes through shared memory a span at a time. Each warp reads its own weights, one span ahead.
template <class Decoder>
__global__ void __launch_bounds__(kWarps* kWarp, 3)
    codes_kernel(const __grid_constant__ Products products, Tensor arranged, TileList list, unsigned tile_blocks) {
  using T = typename Decoder::Type;
  constexpr int kTerms = kSpanTerms<Decoder>;
  auto& shared = shared_as<Shared<Decoder>>();
  const Product& product = products.list[blockIdx.y];
  begin_kernel();
  if (blockIdx.x / tile_blocks >= list.counts->tiles) return;
  const Rows tile = list.tiles[blockIdx.x / tile_blocks];
  const int first_output = blockIdx.x % tile_blocks * kOutputs + warp_index() * kWarpParts * kFragment;
  const int spans = static_cast<int>(arranged.cols) / kTerms;

  quantized::Strip strips[2 * kWarpParts];
  const auto read = [&](int span) {
#pragma unroll
    for (int i = 0; i < 2 * kWarpParts; ++i) {
      const int output = min(first_output + Sums::row_of_half(i), static_cast<int>(product.call.c.cols) - 1);
      strips[i] = quantized::read_strip<Decoder>(product.strips, tile.weight_row + output,
                                                 span * kSpanStrips + lane_index() % kSpanStrips);
    }
  };
  read(0);
  Sums sums[kWarpParts][kTileRows / kFragment];
  pipeline<2>(
      spans,
      [&](int span, int stage) {
        shared.inputs[stage].template fetch<kWarps * kWarp>(at<T>(arranged, tile.first, span * kTerms), arranged.stride,
                                                            tile.count, kTerms);
      },
      [&](int span, int stage) {
        const DType type = product.strips.scale_type;
        const Decoder rows[] = {{strips[0], type}, {strips[1], type}, {strips[2], type}, {strips[3], type}};
        if (span + 1 < spans) read(span + 1);
#pragma unroll
        for (int pack = 0; pack < Decoder::kPacks; ++pack) {
          const quantized::Factors<Decoder> weights[kWarpParts] = {{rows[0], rows[1], pack}, {rows[2], rows[3], pack}};
#pragma unroll
          for (int n = 0; n < kTileRows / kFragment; ++n) {
            if (n * kFragment >= tile.count) break;
            const Right first = shared.inputs[stage].right(n * kFragment, 2 * pack * kFragment);
            const Right second = shared.inputs[stage].right(n * kFragment, (2 * pack + 1) * kFragment);
            for (int m = 0; m < kWarpParts; ++m) multiply_add<T>(sums[m][n], weights[m].first, first);
            for (int m = 0; m < kWarpParts; ++m) multiply_add<T>(sums[m][n], weights[m].second, second);
          }
        }
      });
#pragma unroll
  for (int n = 0; n < kTileRows / kFragment; ++n) {
#pragma unroll
    for (int m = 0; m < kWarpParts; ++m) {
      shared.passages[warp_index()].template write<T>(product.call, tile, n * kFragment, first_output + m * kFragment,
                                                      sums[m][n]);
    }
  }
}

}  // namespace

size_t arranged_bytes(const Call& call) {
  if (!call.transpose_b || !call.b.format.quantized() || !is_half(call.a.dtype)) return 0;
  return call.c.rows * round_up<int64_t>(call.a.cols, kLongestSpan) * size_of(call.a.dtype);
}

void multiply_codes(Context& context, Calls calls, const kernel::Activate& producer) {
  const Call& call = calls.front();
  quantized::with_decoder(as_matmul(call), [&]<class Decoder>(std::type_identity<Decoder>) {
    static_assert(kLongestSpan % kSpanTerms<Decoder> == 0);
    const auto terms = round_up<int64_t>(call.a.cols, kSpanTerms<Decoder>);
    const Tensor arranged{context.scratch.data() + list_bytes(call), call.a.dtype, call.c.rows, terms, terms};
    const auto packs = static_cast<int>(terms / kPack);
    const int arrangers = round_up(ceil_div(packs, ceil_div(packs, kArrangers)), kWarp);
    launch(context, arrange_kernel<Decoder>, {blocks(arranged.rows), arrangers}, call.a, call.a_rows, producer,
           arranged);
    if (context.gpu.hopper) return multiply_codes_on_hopper(context, calls, arranged);
    const TileList list = list_tiles(context, call, kTileRows, kFragment);
    const auto tile_blocks = ceil_div<unsigned>(call.c.cols, kOutputs);
    launch(context, codes_kernel<Decoder>,
           {blocks(int64_t{list.most} * tile_blocks, std::ssize(calls)), kWarps * kWarp, sizeof(Shared<Decoder>)},
           products_of(context, calls), arranged, list, tile_blocks);
  });
}

}  // namespace ferrule::cuda::grouped
