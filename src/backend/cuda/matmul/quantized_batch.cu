#include "backend/cuda/matmul/quantized_strips.cuh"

// A product with up to 64 tokens a block. The tokens pass through shared memory a span at a time, and each warp
// has 32 rows of weights to itself. Where that makes too few blocks, they split the columns too, and a second kernel
// adds up their sums.
namespace ferrule::cuda::quantized {
namespace {

// On an H100, decoding to scratch is quicker from here on.
constexpr int kMaxTokens = 192;
constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kLaneRows = 4;
constexpr int kWarpRows = 8 * kLaneRows;
constexpr int kBlockRows = kWarps * kWarpRows;
constexpr int kResidentBlocks = 3;
constexpr int kStages = 2;
constexpr int kMinSplitSpans = 4;

struct Plan {
  Strips weights;
  int spans;  // in a row
  int splits;
  float* parts;  // [splits][tokens][outputs], if there are several
};

// Where a token's pack lies in its span. Packs swap only within 128 bytes, which keeps the fetches whole, and so that
// the eight lanes of two tokens read from different banks.
template <class Decoder>
__device__ int place_of(int token, int pack) {
  return pack ^ pack / 8 ^ token % 2 * (Decoder::kPacks / 2);
}

template <class Decoder, int Tokens>
union alignas(128) Shared {
  uint4 tokens[kStages][Tokens][kSpanStrips * Decoder::kPacks];
  float sums[Tokens][kBlockRows + 4];
};

template <class Decoder, int Tokens>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) batch_kernel(kernel::Matmul call, Plan plan) {
  using T = typename Decoder::Type;
  constexpr int kSpanPacks = kSpanStrips * Decoder::kPacks;
  __shared__ Shared<Decoder, Tokens> shared;
  release_successor();
  if (!plan.weights.constant) wait_for_predecessor();
  const int first_row = blockIdx.x * kBlockRows;
  const int first_token = blockIdx.y * Tokens;
  const int tokens = min(static_cast<int>(call.a.rows) - first_token, Tokens);
  const int first_span = blockIdx.z * plan.spans / plan.splits;
  const int spans = (blockIdx.z + 1) * plan.spans / plan.splits - first_span;
  const int lane_row = lane_index() / kSpanStrips;
  const int lane_strip = lane_index() % kSpanStrips;

  Strip strips[kLaneRows];
  const auto read = [&](int span) {
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = min(first_row + warp_index() * kWarpRows + lane_row + 8 * i, plan.weights.rows - 1);
      strips[i] = read_strip<Decoder>(plan.weights, row, (first_span + span) * kSpanStrips + lane_strip);
    }
  };
  read(0);
  wait_for_predecessor();

  const auto fetch = [&](int span) {
    const int pack = threadIdx.x % kSpanPacks;
    const int col = ((first_span + span) * kSpanPacks + pack) * kPack;
#pragma unroll
    for (int first = 0; first < Tokens; first += kThreads / kSpanPacks) {
      const int token = first + threadIdx.x / kSpanPacks;
      fetch_pack(shared_address(&shared.tokens[span % kStages][token][place_of<Decoder>(token, pack)]),
                 at<T>(call.a, first_token + token, col), token < tokens && col < call.a.cols);
    }
    commit_fetches();
  };
  float sums[Tokens / kTileTokens][2][4] = {};
  fetch(0);
#pragma unroll 1
  for (int span = 0; span < spans; ++span) {
    await_fetches<0>();
    const DType type = plan.weights.scale_type;
    const Decoder rows[kLaneRows] = {{strips[0], type}, {strips[1], type}, {strips[2], type}, {strips[3], type}};
    if (span + 1 < spans) {
      read(span + 1);
      fetch(span + 1);
    }
#pragma unroll
    for (int pack = 0; pack < Decoder::kPacks; ++pack) {
      const int place = place_of<Decoder>(lane_row, lane_strip * Decoder::kPacks + pack);
      const Factors<Decoder> factors[2] = {{rows[0], rows[1], pack}, {rows[2], rows[3], pack}};
#pragma unroll
      for (int tile = 0; tile < Tokens / kTileTokens; ++tile) {
        const uint4 x = shared.tokens[span % kStages][tile * kTileTokens + lane_row][place];
        for (int part = 0; part < 2; ++part) factors[part].multiply_add(sums[tile][part], Decoder::arranged(x));
      }
    }
  }
  __syncthreads();

  // By way of shared memory, so that neighbouring threads write neighbouring outputs.
#pragma unroll
  for (int tile = 0; tile < Tokens / kTileTokens; ++tile) {
    for (int part = 0; part < 2; ++part) {
      for (int i = 0; i < 4; ++i) {
        shared.sums[tile * kTileTokens + Sums::col(i)][warp_index() * kWarpRows + part * kFragment + Sums::row(i)] =
            sums[tile][part][i];
      }
    }
  }
  __syncthreads();
  static_assert(kThreads == kBlockRows);
  const int output = first_row + threadIdx.x;
  if (output >= plan.weights.rows) return;
  if (plan.splits == 1) {
#pragma unroll 2
    for (int token = 0; token < tokens; ++token) {
      finish_product<T>(call, first_token + token, output, call.alpha * shared.sums[token][threadIdx.x]);
    }
  } else {
    float* part = plan.parts + (blockIdx.z * call.c.rows + first_token) * call.c.cols + output;
#pragma unroll 4
    for (int token = 0; token < tokens; ++token) part[token * call.c.cols] = shared.sums[token][threadIdx.x];
  }
}

template <class T>
__global__ void add_parts_kernel(kernel::Matmul call, Plan plan) {
  begin_kernel();
  const int64_t output = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (output >= call.c.cols) return;
  float sum = 0;
#pragma unroll 4
  for (int split = 0; split < plan.splits; ++split) {
    sum += plan.parts[(split * call.c.rows + blockIdx.y) * call.c.cols + output];
  }
  finish_product<T>(call, blockIdx.y, output, call.alpha * sum);
}

template <int Tokens>
void multiply(Context& context, const kernel::Matmul& call) {
  Plan plan{.weights = strips_of(context, call.quantized_b), .parts = reinterpret_cast<float*>(context.scratch.data())};
  plan.spans = ceil_div(plan.weights.row_strips, kSpanStrips);
  const int64_t row_blocks = ceil_div(plan.weights.rows, kBlockRows);
  const auto token_blocks = ceil_div<int64_t>(call.a.rows, Tokens);
  const int64_t to_fill = kResidentBlocks * context.gpu.multiprocessors / (row_blocks * token_blocks);
  const auto with_room = static_cast<int64_t>(kProductScratchBytes / sizeof(float)) / call.c.count();
  plan.splits =
      static_cast<int>(std::max<int64_t>(std::min<int64_t>({to_fill, with_room, plan.spans / kMinSplitSpans}), 1));
  with_decoder(call, [&]<class Decoder>(std::type_identity<Decoder>) {
    launch(context, batch_kernel<Decoder, Tokens>, {blocks(row_blocks, token_blocks, plan.splits), kThreads}, call,
           plan);
    if (plan.splits == 1) return;
    constexpr int kAdders = 512;
    launch(context, add_parts_kernel<typename Decoder::Type>,
           {blocks(ceil_div<int64_t>(call.c.cols, kAdders), call.c.rows), kAdders}, call, plan);
  });
}

}  // namespace

bool lacks_decoder(const kernel::Matmul& call) {
  return call.transpose_b && call.a.rows <= kMaxTokens && !has_decoder(call);
}

bool multiply_batch(Context& context, const kernel::Matmul& call) {
  if (!has_decoder(call) || call.a.rows > kMaxTokens) return false;
  if (call.a.rows <= 16) {
    multiply<16>(context, call);
  } else if (call.a.rows <= 32) {
    multiply<32>(context, call);
  } else {
    multiply<64>(context, call);
  }
  return true;
}

}  // namespace ferrule::cuda::quantized
