#include "jobs/bench_job.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/log.h"
#include "core/quantize.h"
#include "core/stopwatch.h"
#include "data/data_location.h"
#include "generate/generation.h"
#include "generate/scheduler.h"
#include "jobs/records.h"
#include "jobs/trained_parts.h"
#include "plan/generation_planner.h"
#include "plan/speed_probe.h"

namespace ferrule {
namespace {

constexpr const char* kDefaultConfig = R"({
  "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072,
  "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
  "rope_theta": 1e6, "max_position_embeddings": 40960, "tie_word_embeddings": true, "dtype": "bfloat16"})";

Runtime open_runtime(const BenchOptions& options) {
  if (!options.model.model.empty()) return Runtime(options.model);
  return Runtime(options.model, Config(parse_json(kDefaultConfig, "the default model"), "the default model"));
}

std::vector<int32_t> random_ids(uint64_t key, int64_t count, int64_t vocab) {
  std::vector<int32_t> ids(static_cast<size_t>(count));
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(random_bits(key, i) % vocab);
  return ids;
}

// 191 tokens on average, of which the last 63% are trained.
Dataset generated_records(int64_t count, int64_t vocab) {
  Dataset dataset;
  for (int64_t index = 0; index < count; ++index) {
    const auto length = static_cast<int64_t>(96 + random_bits(1, index) % 191);
    Sequence sequence{random_ids(index, length, vocab), std::vector<uint8_t>(length, 1)};
    std::fill_n(sequence.trained.begin(), length * 37 / 100, 0);
    dataset.records.push_back({{std::move(sequence)}});
  }
  return dataset;
}

// What one token reads: the matrices of all layers, its share of their experts, and the head.
struct Footprint {
  double layer_weights = 0;
  double head_weights = 0;
  double bytes = 0;
};

Footprint footprint(Runtime& runtime) {
  const Model& model = runtime.model();
  Footprint total;
  for (const Parameter& parameter : model.parameters()) {
    const bool is_head = model.is_head(parameter);
    const double share = share_read_for_a_token(model, parameter);
    (is_head ? total.head_weights : total.layer_weights) +=
        share * static_cast<double>(parameter.rows() * parameter.cols());
    for (const auto& slice : parameter.slices)
      total.bytes += share * static_cast<double>(slice.size * row_bytes(slice.format, parameter.width));
  }
  return total;
}

void bench_generation(const BenchOptions& options, BenchResult& result) {
  Runtime runtime = open_runtime(options);
  runtime.open_adapter();
  Model& model = runtime.model();
  result.device = runtime.device().info().description;
  result.dtype = runtime.dtype();
  const PlannedGeneration planned =
      plan_generation(runtime, options.depth + options.prompt_tokens + options.decode_tokens, options.prompt_tokens,
                      options.sequences, options.quantize_cache, options.depth > 0 ? 1 : 0);
  planned.memory.require_fit();
  const size_t budget = planned.memory.pools.front().budget;
  const PeakSpeeds peak = measure_peak_speeds(runtime.device(), runtime.dtype(), runtime.threads(),
                                              budget - std::min(budget, runtime.device().used_bytes()));
  result.flops = peak.flops;
  result.bytes_per_s = peak.bytes_per_s;

  Scheduler scheduler(runtime.reserve(), model, runtime.dtype(), planned.generation);
  runtime.load();
  scheduler.dry_run();

  const auto run = [&](uint64_t key, int64_t sequences, int64_t tokens) {
    std::vector<GenerationRequest> requests;
    for (int64_t i = 0; i < sequences; ++i) {
      // The first run leaves the shared start in the prefix cache.
      std::vector<int32_t> ids = random_ids(0, options.depth, model.vocab_size());
      std::ranges::copy(random_ids(random_bits(key, i), options.prompt_tokens, model.vocab_size()),
                        std::back_inserter(ids));
      requests.push_back({std::move(ids), {.temperature = 0}, tokens});
      requests.back().shared_length = options.depth;
    }
    std::vector<Generation> generations = generate(scheduler, requests);
    if (os::stop_requested()) throw Interrupted("stopped");
    return generations;
  };
  run(1, runtime.device().info().accelerator ? options.sequences : 1, 2);
  // A full batch may have pushed the shared start's snapshot or window out again.
  if (options.depth > 0 && options.sequences > 1) run(3, 1, 1);
  // The last to start has waited for all prompts, and then decodes beside nearly all others.
  const Generation last =
      std::ranges::max(run(2, options.sequences, options.decode_tokens), {}, &Generation::prefill_seconds);
  const auto sequences = static_cast<double>(options.sequences);
  const Footprint read = footprint(runtime);
  const double multiplied = result.flops / (2 * (read.layer_weights + read.head_weights));
  result.prefill = {sequences * last.prefill_speed(), result.flops / (2 * read.layer_weights)};
  result.decode = {sequences * last.decode_speed(), std::min(sequences * result.bytes_per_s / read.bytes, multiplied)};
  result.output_tokens_per_s =
      sequences * static_cast<double>(options.decode_tokens) / (last.prefill_seconds + last.decode_seconds);
}

void bench_training(const BenchOptions& options, BenchResult& result) {
  Runtime runtime = open_runtime(options);
  Model& model = runtime.model();
  choose_trained_parts(runtime,
                       {.lora = options.model.lora.empty() ? LoraOptions{.rank = 16, .alpha = 16} : LoraOptions{}}, {});
  const bool on_cpu = !runtime.device().info().accelerator;
  const int64_t warmup = on_cpu ? 1 : 5;
  const int64_t total = warmup + (options.steps > 0 ? options.steps : on_cpu ? 3 : 300);
  const Dataset data =
      options.datasets.empty()
          ? generated_records(std::min<int64_t>(total * options.batch_size, 1 << 16), model.vocab_size())
          : RecordReader(runtime, {}).read(DataLocation{.paths = options.datasets}.find(DataLocation::Use::Training));
  const TrainSettings settings{
      .batching = {.records_per_step = options.batch_size, .max_steps = total, .shuffle = false},
      .schedule = {.shape = "constant", .peak = 1e-4}};
  StepOrder order(data, settings.batching);
  const PlannedPasses planned = plan_training(runtime, {data, nullptr, settings, order});
  planned.memory.require_fit();
  notice("Memory: {}", planned.memory.summary());
  Trainer trainer(runtime.reserve(), model, runtime.dtype(), settings, order, planned.passes);
  runtime.load();
  trainer.optimizer.refresh_working_copy();
  trainer.dry_run(planned.graph_sizes);

  result.first_loss = trainer.step().loss;
  while (trainer.state.step < warmup) trainer.step();
  runtime.device().synchronize();
  const Stopwatch watch;
  double tokens = 0;
  while (trainer.state.step < total) {
    const StepResult step = trainer.step();
    tokens += static_cast<double>(step.tokens);
    result.last_loss = step.loss;
  }
  runtime.device().synchronize();
  const double speed = tokens / watch.seconds();

  // A frozen weight is multiplied once forward and once backward; the head only for trained tokens.
  const Sequences sequences = all_sequences(data);
  const double trained_share =
      static_cast<double>(trained_count(sequences)) / static_cast<double>(token_count(sequences));
  result.train = {
      speed, result.flops / (4 * (footprint(runtime).layer_weights + trained_share * footprint(runtime).head_weights))};
  result.train_peak_bytes = runtime.peak_bytes();
}

}  // namespace

BenchResult run_bench(const BenchOptions& options) {
  if (options.model.model.empty() && !options.datasets.empty())
    throw InputError("--dataset needs --model, for its tokenizer");
  BenchResult result;
  bench_generation(options, result);
  if (options.training) bench_training(options, result);
  return result;
}

}  // namespace ferrule
