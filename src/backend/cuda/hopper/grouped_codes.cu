#include "backend/cuda/hopper/code_ring.cuh"

// The forward direction: a lane reads a strip of each of its two outputs, and the input has been arranged to match.
namespace ferrule::cuda::grouped {
namespace codes {
namespace {

using quantized::kSpanStrips;

template <class Decoder>
struct Forward {
  using T = typename Decoder::Type;

  // The instruction's width goes up by so many parts. Only the usual formats get all widths, which cost code.
  static constexpr bool kIsUsual =
      std::is_same_v<Decoder, quantized::MxFp4Decoder<Bf16>> || std::is_same_v<Decoder, quantized::NibbleDecoder<Bf16>>;
  static constexpr int kPartStep = kIsUsual ? 1 : 3;
  static constexpr int kSpanTerms = kSpanStrips * Decoder::kPacks * kPack;
  static constexpr int kSpanBytes = kSpanStrips * sizeof(uint4);
  static constexpr int kTableBytes = 0;
  static constexpr int kFeederArrivals = 1;
  static constexpr int kFeederRegisters = 32;
  static constexpr int kWorkerRegisters = 160;

  // The rows of scales are too oddly spaced for the copy engine, so workers read them through the L2 cache.
  __device__ static void prefetch_scalings(const CodePlan& plan, const Task& task) {
    const quantized::Strips& strips = plan.products.list[task.product].strips;
    const int row = task.tile.weight_row + task.output;
    const int row_bytes = (strips.row_strips >> strips.group_shift) * sizeof(typename Decoder::Scale);
    const int bytes = min(task.boxes * kBoxOutputs, strips.rows - row) * row_bytes;
    prefetch_range(strips.scales + int64_t{row} * row_bytes, bytes);
    if constexpr (Decoder::kAffine) prefetch_range(strips.biases + int64_t{row} * row_bytes, bytes);
  }

  __device__ static void feed(const CodePlan& plan, int warp) {
    if (warp != 0 || !is_elected()) return;
    Ring ring;
    for (int turn = 0;; ++turn) {
      const Task task = draw_task<Forward>(plan, turn);
      signals().tasks[turn % Signals::kTasks] = task;
      if (task.parts == 0) {
        ring.emptied().wait(ring.lap ^ 1);
        return ring.filled().arrive();
      }
      prefetch_scalings(plan, task);
#pragma unroll 1
      for (int span = 0; span < plan.spans; ++span, ring.advance(plan)) {
        ring.emptied().wait(ring.lap ^ 1);
        fetch_span<Forward>(plan, task, ring, span, [&](uint32_t target, int output) {
          fetch_box(target, plan.codes[task.product], task.tile.weight_row + output, span * kSpanBytes, ring.filled(),
                    false);
        });
      }
    }
  }

  template <int Parts>
  __device__ __forceinline__ static void multiply(const CodePlan& plan, const Task& task, Ring& ring, int warp,
                                                  Sums (&sums)[Parts]) {
    const Product& product = plan.products.list[task.product];
    const quantized::Strips& matrix = product.strips;
    int rows[2];
    quantized::Strip strips[2] = {};
    const auto read_scalings = [&](int span) {
      for (int half = 0; half < 2; ++half) {
        const uint32_t index =
            quantized::strip_index(matrix, rows[half], span * kSpanStrips + lane_index() % kSpanStrips);
        quantized::read_scaling<Decoder>(matrix, index, strips[half]);
      }
    };
    for (int half = 0; half < 2; ++half) {
      const int output = task.output + warp * kFragment + Sums::row_of_half(half);
      rows[half] = task.tile.weight_row + min(output, static_cast<int>(product.call.c.cols) - 1);
    }
    read_scalings(0);

#pragma unroll 1
    for (int span = 0; span < plan.spans; ++span, ring.advance(plan)) {
      const uint32_t own = ring.codes(plan) + warp * kFragment * kSpanBytes + lane_index() * sizeof(uint4);
      const uint64_t input = describe(ring.input<Forward>(plan), kRowBytes, 0);
      ring.filled().wait(ring.lap);
      for (int half = 0; half < 2; ++half) strips[half].codes = pack_at(own + half * kWarp * sizeof(uint4));
      const Decoder upper(strips[0], matrix.scale_type);
      const Decoder lower(strips[1], matrix.scale_type);
      read_scalings(span + 1);
#pragma unroll
      for (int box = 0; box < Decoder::kPacks / 2; ++box) {
        const quantized::Factors early(upper, lower, 2 * box);
        const quantized::Factors late(upper, lower, 2 * box + 1);
        Left weights[] = {early.first, early.second, late.first, late.second};
        multiply_box<T>(sums, weights, input, box);
      }
      release(ring.emptied());
    }
  }

  __device__ __forceinline__ static void write(const Call& call, const Task& task, int parts, int warp,
                                               const Sums (&sums)[kMaxParts]) {
    __shared__ Passage passages[kWorkerWarps];
#pragma unroll
    for (int n = 0; n < kMaxParts; ++n) {
      if (n < parts) passages[warp].write<T>(call, task.tile, n * kFragment, task.output + warp * kFragment, sums[n]);
    }
  }
};

}  // namespace
}  // namespace codes

void multiply_codes_on_hopper(Context& context, Calls calls, const Tensor& arranged) {
  quantized::with_decoder(as_matmul(calls.front()), [&]<class Decoder>(std::type_identity<Decoder>) {
    codes::run<codes::Forward<Decoder>>(context, calls, arranged);
  });
}

}  // namespace ferrule::cuda::grouped
