#include "check/speeds.h"

#include <algorithm>
#include <array>

#include "check/trial.h"
#include "core/error.h"
#include "core/os.h"
#include "core/quantize.h"
#include "core/stopwatch.h"

namespace ferrule::check {
namespace {

constexpr double kLongEnoughSeconds = 0.02;
constexpr size_t kMostBytes = size_t{512} << 20;
constexpr int64_t kWidth = 2048;
constexpr int64_t kHeads = 16;
constexpr int64_t kKeyHeads = 4;
constexpr int64_t kHeadDim = 128;

struct Workload {
  std::vector<Kernel> calls;
  double amount = 0;  // in the benchmark's unit, times seconds
};

struct Benchmark {
  const char* name;
  const char* unit;
  Workload (*make)(Trial& trial, int64_t scale);  // its memory and its work grow as `scale` does
};

WeightFormat format_named(std::string_view name) {
  return name.empty() ? WeightFormat{.dtype = DType::BF16} : parse_weight_format(name, DType::BF16);
}

double billions(int64_t count) { return static_cast<double>(count) / 1e9; }

kernel::Matmul product(Trial& trial, int64_t tokens, const WeightMatrix& weights) {
  const bool quantized = weights.format.quantized();
  return {.a = trial.random(tokens, kWidth),
          .b = quantized ? Tensor() : weights.codes,
          .c = trial.zeros(trial.type, tokens, weights.rows()),
          .transpose_b = true,
          .quantized_b = quantized ? weights : WeightMatrix(),
          .may_quantize_a = quantized};
}

Workload prefill(Trial& trial, int64_t scale, std::string_view format) {
  const int64_t tokens = 32 * scale;
  return {{product(trial, tokens, trial.weights(format_named(format), kWidth, kWidth))},
          billions(2 * tokens * kWidth * kWidth)};
}

// It starts beyond the size of most caches.
Workload decoding(Trial& trial, int64_t scale, std::string_view format) {
  const size_t each = row_bytes(format_named(format), kWidth);
  const int64_t rows = round_up<int64_t>((scale << 25) / static_cast<int64_t>(each), 64);
  return {{product(trial, 1, trial.weights(format_named(format), rows, kWidth))}, billions(rows * each)};
}

Workload expert_decoding(Trial& trial, int64_t scale) {
  const int64_t experts = 8 * scale;
  const WeightFormat format = format_named("mxfp4");
  const kernel::GroupedMatmul call{.a = trial.random(experts, kWidth),
                                   .offsets = trial.indices(experts + 1, experts + 1, 1),
                                   .b = trial.weights(format, experts * kWidth, kWidth),
                                   .expert_rows = kWidth,
                                   .c = trial.zeros(trial.type, experts, kWidth),
                                   .transpose_b = true,
                                   .may_quantize_a = true};
  return {{call}, billions(experts * kWidth * row_bytes(format, kWidth))};
}

kernel::AttentionInputs attention_inputs(Trial& trial, const Tensor& positions) {
  const Tensor keys = trial.random(positions.cols, kKeyHeads * kHeadDim);
  return {trial.random(positions.cols, kHeads * kHeadDim), keys, trial.like(keys), positions, kHeadDim, 0.1F};
}

Workload flash_attention(Trial& trial, int64_t scale, bool backward) {
  const auto length = static_cast<int32_t>(std::min<int64_t>(128 * scale, 2048));
  const kernel::AttentionInputs in =
      attention_inputs(trial, trial.positions(std::vector<int32_t>(128 * scale / length, length)));
  const kernel::Attention forward{in, trial.like(in.q), trial.random_f32(kHeads, in.q.rows)};
  const double amount = billions(2 * in.q.count() * length);
  if (!backward) return {{forward}, amount};
  return {{forward,
           kernel::AttentionBackward{forward, trial.like(in.q), trial.like(in.q), trial.like(in.k), trial.like(in.v)}},
          3.5 * amount};
}

Workload paged_decoding(Trial& trial, int64_t scale) {
  const int64_t blocks = 64 * scale;
  const Tensor cache = trial.random(blocks * kernel::kCacheBlockTokens, 2 * kKeyHeads * kHeadDim);
  const kernel::AttentionInputs in = attention_inputs(trial, trial.ints({static_cast<int32_t>(cache.rows - 1)}));
  return {{kernel::PagedAttention{in, cache, trial.offsets({1}), trial.indices(blocks, blocks, 1), 1, cache.rows,
                                  trial.like(in.q)}},
          billions(cache.bytes())};
}

Workload delta_prefill(Trial& trial, int64_t scale) {
  const auto tokens = static_cast<int32_t>(32 * scale);
  const Tensor wide = trial.random(tokens, kHeads * kHeadDim);
  const Tensor gates = trial.random(tokens, kHeads);
  const Tensor rates = trial.random_f32(1, kHeads);
  return {{kernel::GatedDelta{{trial.positions({tokens})},
                              wide,
                              trial.like(wide),
                              trial.like(wide),
                              gates,
                              gates,
                              rates,
                              rates,
                              kHeadDim,
                              trial.like(wide)}},
          tokens / 1e3};
}

Workload scan_prefill(Trial& trial, int64_t scale) {
  const auto tokens = static_cast<int32_t>(32 * scale);
  const Tensor x = trial.random(tokens, kWidth);
  const Tensor rates = trial.random_f32(1, 2 * kHeads);
  return {{kernel::SelectiveScan{{trial.positions({tokens})},
                                 x,
                                 trial.random(tokens, kHeadDim),
                                 trial.random(tokens, kHeadDim),
                                 trial.random(tokens, 2 * kHeads),
                                 rates,
                                 rates,
                                 rates,
                                 kHeadDim,
                                 trial.like(x)}},
          tokens / 1e3};
}

// What a decoding step pays for each of its many small kernels.
Workload small_calls(Trial& trial, int64_t /*scale*/) {
  constexpr int kCalls = 256;
  const Tensor weight = trial.random(1, kWidth);
  const std::array<Tensor, 2> rows = {trial.like(weight), trial.like(weight)};
  Workload workload{.amount = kCalls / 1e3};
  for (int call = 0; call < kCalls; ++call)
    workload.calls.emplace_back(
        kernel::AddRmsNorm{.x = rows[call % 2], .weight = weight, .eps = 1, .y = rows[1 - call % 2]});
  return workload;
}

constexpr auto kBenchmarks = std::to_array<Benchmark>({
    {"GEMM", "GFLOP/s", [](Trial& trial, int64_t scale) { return prefill(trial, scale, ""); }},
    {"GEMM, affine4", "GFLOP/s", [](Trial& trial, int64_t scale) { return prefill(trial, scale, "affine4"); }},
    {"decoding GEMM", "GB/s", [](Trial& trial, int64_t scale) { return decoding(trial, scale, ""); }},
    {"decoding GEMM, affine4", "GB/s", [](Trial& trial, int64_t scale) { return decoding(trial, scale, "affine4"); }},
    {"decoding experts, mxfp4", "GB/s", expert_decoding},
    {"attention", "GFLOP/s", [](Trial& trial, int64_t scale) { return flash_attention(trial, scale, false); }},
    {"attention with backward", "GFLOP/s",
     [](Trial& trial, int64_t scale) { return flash_attention(trial, scale, true); }},
    {"decoding attention", "GB/s", paged_decoding},
    {"gated delta rule", "k tokens/s", delta_prefill},
    {"selective scan", "k tokens/s", scan_prefill},
    {"small calls", "k calls/s", small_calls},
});

// The best of a few runs, of which the first may compile the kernel.
double seconds_for(Device& device, std::span<const Kernel> calls) {
  size_t bytes = 1;
  for (const Kernel& call : calls) bytes = std::max(bytes, device.scratch_bytes(call));
  const DeviceMemory scratch = device.allocate(bytes);
  device.synchronize();
  double best = 1e30;
  for (int run = 0; run < (best > kLongEnoughSeconds ? 2 : 5); ++run) {
    const Stopwatch watch;
    device.run(calls, {scratch.get(), bytes});
    device.synchronize();
    best = std::min(best, watch.seconds());
  }
  return best;
}

double measure(Device& device, const Benchmark& benchmark) {
  const size_t room = std::min(kMostBytes, device.available_bytes() / 4);
  size_t bytes_before = 0;
  for (int64_t scale = 1;; scale *= 2) {
    Trial trial(device, DType::BF16, false);
    const Workload workload = benchmark.make(trial, scale);
    const double seconds = seconds_for(device, workload.calls);
    const bool can_grow = trial.allocated_bytes() > bytes_before && 2 * trial.allocated_bytes() <= room;
    if (seconds >= kLongEnoughSeconds || !can_grow) return workload.amount / seconds;
    bytes_before = trial.allocated_bytes();
  }
}

}  // namespace

std::vector<Speed> measure_speeds(Device& device) {
  std::vector<Speed> speeds;
  for (const Benchmark& benchmark : kBenchmarks) {
    if (os::stop_requested()) throw Interrupted("stopped while timing {}", device.info().name);
    Speed& speed = speeds.emplace_back(Speed{.name = benchmark.name, .unit = benchmark.unit});
    try {
      speed.value = measure(device, benchmark);
    } catch (const std::exception& error) {
      speed.failure = error.what();
    }
  }
  return speeds;
}

}  // namespace ferrule::check
