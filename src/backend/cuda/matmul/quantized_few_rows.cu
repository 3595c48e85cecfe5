#include "backend/cuda/activations.cuh"
#include "backend/cuda/matmul/quantized_strips.cuh"

// A product with a few tokens takes as long as reading the weights. Each block has an even share of their rows and
// walks it 16 rows at a time, while its warps share the columns.
namespace ferrule::cuda::quantized {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kResidentWarps = 32;
constexpr int kStepSpans = 2;  // of a warp: one cache line of each row
constexpr int kSumsStride = kMaxWarps + 1;
constexpr size_t kMaxSharedBytes = 99 * 1024;
// A multiprocessor must run empty to divide its memory anew between blocks and the L1 cache. So on Hopper products of
// all usual widths ask for the same percentage, which holds two blocks of up to this size.
constexpr int kCommonCarveout = 30;
constexpr size_t kCommonSharedBytes = 40000;

// At most one is present, and every block then repeats it instead of reading a.
struct Producer {
  kernel::AddRmsNorm norm;
  kernel::Activate activate;
};

// Tokens in shared memory. Within a span, the packs that four lanes read at once lie side by side.
template <class Decoder>
struct TokenLayout {
  static constexpr int kSpanPacks = kSpanStrips * Decoder::kPacks;

  // The gap keeps two tokens in different banks.
  static constexpr int stride(int spans) { return spans * kSpanPacks + kSpanStrips; }
  static constexpr uint32_t place_of(uint32_t pack) {
    return pack / kSpanPacks * kSpanPacks + pack % Decoder::kPacks * kSpanStrips + pack / Decoder::kPacks % kSpanStrips;
  }
};

// Block 0 also writes the producer's outputs.
template <class Decoder>
__device__ void stage_tokens(const Tensor& a, const Producer& producer, int spans, uint4* staged) {
  using T = typename Decoder::Type;
  using Layout = TokenLayout<Decoder>;
  const int packs = static_cast<int>(a.cols / kPack);
  const auto put = [&](int token, int pack, const uint4& values) {
    staged[token * Layout::stride(spans) + Layout::place_of(pack)] = Decoder::arranged(values);
  };
  const auto put_produced = [&](int pack, const Floats<kPack>& x) {
    const uint4 values{pair_of<T>(x[0], x[1]), pair_of<T>(x[2], x[3]), pair_of<T>(x[4], x[5]), pair_of<T>(x[6], x[7])};
    put(0, pack, values);
    if (blockIdx.x == 0) *reinterpret_cast<uint4*>(at<T>(a, 0, pack * kPack)) = values;
  };
  if (const kernel::AddRmsNorm& norm = producer.norm; norm.y.data != nullptr) {
    add_rms_norm<T, kPack>(norm, 0, [&](int64_t col, const Floats<kPack>& sum, const Floats<kPack>& y) {
      put_produced(static_cast<int>(col / kPack), y);
      if (blockIdx.x == 0 && norm.sum.data != nullptr) store<T>(norm.sum, 0, col, sum);
    });
  } else if (producer.activate.out.data != nullptr) {
#pragma unroll 1
    for (int pack = threadIdx.x; pack < packs; pack += blockDim.x) {
      put_produced(pack, activated<T, kPack>(producer.activate, 0, pack * kPack));
    }
  } else {
    // Several loads at once, since each waits for the L2 cache.
    constexpr int kLoads = 4;
    const int count = static_cast<int>(a.rows) * packs;
    for (int first = threadIdx.x; first < count; first += kLoads * blockDim.x) {
      uint4 values[kLoads];
      for (int i = 0; i < kLoads; ++i) {
        const int index = min(first + i * static_cast<int>(blockDim.x), count - 1);
        values[i] = *reinterpret_cast<const uint4*>(at<T>(a, index / packs, index % packs * kPack));
      }
      for (int i = 0; i < kLoads; ++i) {
        if (const int index = first + i * blockDim.x; index < count) put(index / packs, index % packs, values[i]);
      }
    }
  }
  if (const int pack = packs + threadIdx.x; pack < spans * Layout::kSpanPacks) {
#pragma unroll 1
    for (int token = 0; token < a.rows; ++token) put(token, pack, uint4{});
  }
  __syncthreads();
}

template <class Decoder>
__global__ void __launch_bounds__(kMaxWarps* kWarp, kResidentWarps / kMaxWarps)
    few_rows_kernel(kernel::Matmul call, Producer producer, Strips weights, int steps) {
  using Layout = TokenLayout<Decoder>;
  if (!weights.constant) wait_for_predecessor();
  const auto start_of = [&](int64_t block) { return static_cast<int>(block * weights.rows / gridDim.x); };
  const int first = start_of(blockIdx.x);
  const int end = start_of(blockIdx.x + 1);
  const int lane_row = lane_index() / kSpanStrips;
  const int lane_strip = lane_index() % kSpanStrips;

  Strip strips[kStepSpans][2];
  const auto read = [&](int tile, int step, int span) {
    for (int half = 0; half < 2; ++half) {
      strips[span][half] = read_strip<Decoder>(weights, min(tile + lane_row + 8 * half, end - 1),
                                               (step * kStepSpans + span) * kSpanStrips + lane_strip);
    }
  };
  for (int span = 0; span < kStepSpans; ++span) read(first, warp_index(), span);
  if (const Tensor& weight = producer.norm.weight; threadIdx.x * kPack < weight.cols) {
    prefetch(at<typename Decoder::Type>(weight, 0, threadIdx.x * kPack));
  }
  wait_for_predecessor();
  // Not earlier: small products were slower with several later kernels waiting beside them.
  release_successor();

  const int tokens = static_cast<int>(call.a.rows);
  const int warps = blockDim.x / kWarp;
  const int stride = Layout::stride(steps * kStepSpans);
  uint4* staged = &shared_as<uint4>();
  stage_tokens<Decoder>(call.a, producer, steps * kStepSpans, staged);
  // Lanes past the last token repeat it, and their sums are dropped.
  const uint4* own_token = staged + min(lane_row, tokens - 1) * stride + lane_strip;
  // [2][tokens][16][kSumsStride]. Tiles use the two parts in turns, so that one barrier serves.
  float* all_sums = reinterpret_cast<float*>(staged + tokens * stride);
  const int tile_sums = tokens * kFragment;

  for (int tile = first; tile < end; tile += kFragment) {
    float sums[4] = {};
#pragma unroll 1
    for (int step = warp_index(); step < steps; step += warps) {
      const bool is_last = step + warps >= steps;
      const int next_tile = is_last ? tile + kFragment : tile;
      const int next_step = is_last ? warp_index() : step + warps;
#pragma unroll
      for (int span = 0; span < kStepSpans; ++span) {
        const Decoder upper(strips[span][0], weights.scale_type);
        const Decoder lower(strips[span][1], weights.scale_type);
        const uint4* x = own_token + (step * kStepSpans + span) * Layout::kSpanPacks;
#pragma unroll
        for (int pack = 0; pack < Decoder::kPacks; ++pack) {
          Factors(upper, lower, pack).multiply_add(sums, x[pack * kSpanStrips]);
        }
        read(next_tile, next_step, span);
      }
    }

    float* of_warps = all_sums + (tile - first) / kFragment % 2 * tile_sums * kSumsStride;
    for (int i = 0; i < 4; ++i) {
      if (Sums::col(i) < tokens) {
        of_warps[(Sums::col(i) * kFragment + Sums::row(i)) * kSumsStride + warp_index()] = sums[i];
      }
    }
    __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < tile_sums; i += blockDim.x) {
      float sum = 0;
      for (int warp = 0; warp < kMaxWarps; ++warp) sum += warp < warps ? of_warps[i * kSumsStride + warp] : 0;
      const int output = tile + i % kFragment;
      if (output < end) finish_product<typename Decoder::Type>(call, i / kFragment, output, call.alpha * sum);
    }
  }
}

bool multiply(Context& context, const kernel::Matmul& call, const Producer& producer) {
  if (!has_decoder(call) || call.a.rows > kTileTokens) return false;
  const Strips weights = strips_of(context, call.quantized_b);
  const int steps = ceil_div(weights.row_strips, kStepSpans * kSpanStrips);
  const int warps = std::min(steps, kMaxWarps);
  // Blocks fill the GPU. If they left room for the next kernel, it would spread them unevenly.
  const int count = std::min(ceil_div(weights.rows, kFragment), kResidentWarps / warps * context.gpu.multiprocessors);
  bool fits = false;
  with_decoder(call, [&]<class Decoder>(std::type_identity<Decoder>) {
    const size_t token_bytes = TokenLayout<Decoder>::stride(steps * kStepSpans) * sizeof(uint4);
    const size_t shared_bytes = call.a.rows * (token_bytes + 2 * kFragment * kSumsStride * sizeof(float));
    // The norm's sum over the block takes a little too.
    fits = shared_bytes + 1024 <= kMaxSharedBytes;
    if (!fits) return;
    const bool is_common = context.gpu.hopper && shared_bytes <= kCommonSharedBytes;
    check(cudaFuncSetAttribute(few_rows_kernel<Decoder>, cudaFuncAttributePreferredSharedMemoryCarveout,
                               is_common ? kCommonCarveout : cudaSharedmemCarveoutDefault),
          "reserving shared memory");
    launch(context, few_rows_kernel<Decoder>, {blocks(count), warps * kWarp, shared_bytes}, call, producer, weights,
           steps);
  });
  return fits;
}

}  // namespace

bool multiply_few_rows(Context& context, const kernel::Matmul& call) { return multiply(context, call, {}); }

bool multiply_few_rows(Context& context, const kernel::Matmul& call, const kernel::AddRmsNorm& producer) {
  return multiply(context, call, {.norm = producer});
}

bool multiply_few_rows(Context& context, const kernel::Matmul& call, const kernel::Activate& producer) {
  return multiply(context, call, {.activate = producer});
}

}  // namespace ferrule::cuda::quantized
