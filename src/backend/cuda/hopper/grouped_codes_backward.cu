#include "backend/cuda/hopper/code_ring.cuh"

// The backward direction, in bfloat16: the rows of the matrix are the terms, and its columns the outputs.
//
// A transposing ldmatrix gives a lane the same 16 bits of two neighbouring rows, which hold a pair of terms for two or
// four outputs. The pair has two scales, so the feeding warps put a table of scales into each stage.
namespace ferrule::cuda::grouped {
namespace codes {
namespace {

using quantized::as_pair;
using Pair = __nv_bfloat162;

// pair() gives the weights of the lane's first or second output, from a word that starts with their codes.
struct MxFp4Pairs {
  using Scale = uint8_t;
  static constexpr int kBits = 4;
  static constexpr int kPlanes = 1;

  __device__ static uint32_t tabled(uint32_t stored) { return quantized::MxFp4Decoder<Bf16>::scale_bits(stored); }
  __device__ static uint32_t pair(uint32_t word, int output, uint32_t scales, uint32_t) {
    return quantized::MxFp4Decoder<Bf16>::decoded(word, 4 * output, as_pair<Pair>(scales));
  }
};

template <int Bits>
struct AffinePairs {
  using Scale = uint16_t;
  static constexpr int kBits = Bits;
  static constexpr int kPlanes = 2;

  __device__ static uint32_t tabled(uint32_t stored) { return stored; }
  __device__ static uint32_t pair(uint32_t word, int output, uint32_t scales, uint32_t biases) {
    if constexpr (Bits == 4) {
      return quantized::NibbleDecoder<Bf16>::decoded(word >> 4 * output, as_pair<Pair>(scales), as_pair<Pair>(biases));
    } else {
      const float2 scale = __bfloat1622float2(as_pair<Pair>(scales));
      const float2 bias = __bfloat1622float2(as_pair<Pair>(biases));
      return pair_of<Bf16>(fmaf(quantized::byte_value(word, output), scale.x, bias.x),
                           fmaf(quantized::byte_value(word, 2 + output), scale.y, bias.y));
    }
  }
};

template <class Pairs>
struct Backward {
  static constexpr int kPartStep = 2;
  static constexpr int kCodeRowBytes = kBoxOutputs * Pairs::kBits / 8;
  static constexpr int kSpanTerms = kBoxBytes / kCodeRowBytes;
  static constexpr int kFeederArrivals = 1 + kGroupWarps;
  static constexpr int kFeederRegisters = 56;
  static constexpr int kWorkerRegisters = 152;

  // The table has a row for each run of outputs, which is the smallest group. Padding keeps rows in different banks.
  static constexpr int kRunOutputs = 32;
  static constexpr int kRuns = kGroups * kBoxOutputs / kRunOutputs;
  static constexpr int kTableRowBytes = (kSpanTerms + kPack) * 2;
  static constexpr int kTableBytes = round_up(Pairs::kPlanes * kRuns * kTableRowBytes, +kAlignment);
  static constexpr int kReadTerms = 32;  // of one ldmatrix

  __device__ static uint32_t table_row(const CodePlan& plan, const Ring& ring, int plane, int run) {
    return ring.codes(plan) + kCodeBytes + (plane * kRuns + run) * kTableRowBytes;
  }
  // The scales that a lane needs for one ldmatrix are one pack.
  __device__ static int table_place(int term) {
    return term / kReadTerms * kReadTerms + term / 2 % 4 * kPack + term / kPack % 4 * 2 + term % 2;
  }

  // Each eight threads read the scales of one row. Past an edge they repeat what lies there, for zeros of the input.
  __device__ static void feed(const CodePlan& plan, int warp) {
    constexpr int kRowThreads = 8;
    constexpr int kPassTerms = kFeeders / kRowThreads;
    constexpr int kPasses = kSpanTerms / kPassTerms;
    const Call& call = plan.products.list[0].call;
    const int run = min(static_cast<int>(threadIdx.x) % kRowThreads, kRuns - 1);
    const int own_term = threadIdx.x / kRowThreads;
    const auto row_scales = static_cast<int>(call.b.scales.cols);
    Ring ring;
    for (int turn = 0;; ++turn) {
      Task& announced = signals().tasks[turn % Signals::kTasks];
      if (threadIdx.x == 0) announced = draw_task<Backward>(plan, turn);
      sync_threads_at(1, kFeeders);
      const Task task = announced;
      if (task.parts == 0) {
        ring.emptied().wait(ring.lap ^ 1);
        if (threadIdx.x < kFeederArrivals) ring.filled().arrive();
        return;
      }
      const int64_t first_scale = int64_t{task.tile.weight_row} * row_scales +
                                  min((task.output + run * kRunOutputs) / call.b.format.group, row_scales - 1);
#pragma unroll 1
      for (int span = 0; span < plan.spans; ++span, ring.advance(plan)) {
        uint32_t stored[Pairs::kPlanes][kPasses];
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          const int term = min(span * kSpanTerms + pass * kPassTerms + own_term, static_cast<int>(call.a.cols) - 1);
          for (int plane = 0; plane < Pairs::kPlanes; ++plane) {
            stored[plane][pass] = at<typename Pairs::Scale>(plane == 0 ? call.b.scales : call.b.biases, 0,
                                                            first_scale)[term * row_scales];
          }
        }
        ring.emptied().wait(ring.lap ^ 1);
        if (warp == 0 && is_elected()) {
          fetch_span<Backward>(plan, task, ring, span, [&](uint32_t target, int output) {
            fetch_box(target, plan.codes[0], task.tile.weight_row + span * kSpanTerms, output / 8 * Pairs::kBits,
                      ring.filled(), false);
          });
        }
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          for (int plane = 0; plane < Pairs::kPlanes; ++plane) {
            auto* row = reinterpret_cast<uint16_t*>(&pack_at(table_row(plan, ring, plane, run)));
            if (threadIdx.x % kRowThreads < kRuns) {
              row[table_place(pass * kPassTerms + own_term)] = Pairs::tabled(stored[plane][pass]);
            }
          }
        }
        __syncwarp();
        if (lane_index() == 0) ring.filled().arrive();
      }
    }
  }

  // With 4 bits two warps read the same pack of each row, and each takes one byte of a lane's 16 bits.
  static constexpr int kPackWarps = 8 / Pairs::kBits;

  template <int Parts>
  __device__ __forceinline__ static void multiply(const CodePlan& plan, const Task&, Ring& ring, int warp,
                                                  Sums (&sums)[Parts]) {
    const uint32_t own_codes =
        warp / kGroupWarps * kBoxBytes + swizzled<kCodeRowBytes>(lane_index(), warp % kGroupWarps / kPackWarps);
    const int run = warp * kFragment / kRunOutputs;
#pragma unroll 1
    for (int span = 0; span < plan.spans; ++span, ring.advance(plan)) {
      const uint64_t input = describe(ring.input<Backward>(plan), kRowBytes, 0);
      ring.filled().wait(ring.lap);
#pragma unroll
      for (int box = 0; box < kSpanTerms / kDepth; ++box) {
        Left weights[kDepthParts];
#pragma unroll
        for (int read = 0; read < kDepth / kReadTerms; ++read) {
          const int term = box * kDepth + read * kReadTerms;
          const Left words = read_transposed(ring.codes(plan) + own_codes + term * kCodeRowBytes);
          const int place = (term + lane_index() % 4 * kPack) * 2;
          const uint4 scales = pack_at(table_row(plan, ring, 0, run) + place);
          const uint4 biases = pack_at(table_row(plan, ring, Pairs::kPlanes - 1, run) + place);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            weights[2 * read + i / 4].pairs[i % 4] =
                Pairs::pair(words.pairs[i / 2] >> warp % kPackWarps * 8, i % 2, quantized::word_of(scales, i / 2),
                            quantized::word_of(biases, i / 2));
          }
        }
        multiply_box<Bf16>(sums, weights, input, box);
      }
      release(ring.emptied());
    }
  }

  // A lane's two rows of sums are neighbouring outputs. It loads several old values at once, to wait only once.
  __device__ __forceinline__ static void write(const Call& call, const Task& task, int parts, int warp,
                                               const Sums (&sums)[kMaxParts]) {
    constexpr int kPairs = kPartStep * Sums::kCount / 2;
    const int output = task.output + warp / kPackWarps * kPackWarps * kFragment +
                       (lane_index() / 4 * kPackWarps + warp % kPackWarps) * 2;
    const int rows = output < call.c.cols ? task.tile.count - Sums::col(0) : 0;
    Bf16* start = at<Bf16>(call.c, task.tile.first + Sums::col(0), output);
    const auto row_of = [](int pair) { return pair / 2 * kPack + pair % 2; };
#pragma unroll
    for (int n = 0; n < kMaxParts; n += kPartStep, start += kPartStep * kFragment * call.c.stride) {
      if (n >= parts) continue;
      Pack<Bf16, 2> old[kPairs] = {};
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        if (call.accumulate && n * kFragment + row_of(pair) < rows)
          old[pair] = read_pack<2>(start + row_of(pair) * call.c.stride);
      }
#pragma unroll
      for (int pair = 0; pair < kPairs; ++pair) {
        auto values = widened(old[pair]);
        for (int i = 0; i < 2; ++i) values[i] += call.alpha * sums[n + pair / 4][pair % 4 / 2 * 4 + 2 * i + pair % 2];
        if (n * kFragment + row_of(pair) < rows) store(start + row_of(pair) * call.c.stride, values);
      }
    }
  }
};

}  // namespace
}  // namespace codes

bool multiply_codes_backward_on_hopper(Context& context, const Call& call) {
  using namespace codes;
  const WeightFormat& format = call.b.format;
  const bool is_affine = format.mode == Quantization::Affine && format.dtype == DType::BF16;
  if (call.transpose_b || call.a_rows || call.a.dtype != DType::BF16 || call.a.cols % kDepth != 0 ||
      !(is_affine || format.mode == Quantization::MxFp4) ||
      !quantized::has_decoder({.a = call.a, .transpose_b = true, .quantized_b = call.b})) {
    return false;
  }
  const auto way = !is_affine         ? run<Backward<MxFp4Pairs>>
                   : format.bits == 4 ? run<Backward<AffinePairs<4>>>
                                      : run<Backward<AffinePairs<8>>>;
  way(context, {&call, 1}, call.a);
  return true;
}

}  // namespace ferrule::cuda::grouped
