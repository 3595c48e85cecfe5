#include "cli/train_flags.h"

#include "cli/rank_flags.h"
#include "cli/shared_flags.h"
#include "cli/stage_flags.h"
#include "cli/train_config.h"
#include "core/error.h"

namespace ferrule::cli {
namespace {

using Takes = Flags::Takes;

constexpr Flags::Range kShare = {0, 1};
constexpr Flags::Range kRate = {0, 3e38};

void add_adapter_flags(Flags& flags, TrainOptions& options) {
  LoraOptions& lora = options.lora;
  flags.group("What is trained");
  flags.choice("--fine-tune-type", {"lora", "full"}, "An adapter (default) or all weights",
               [&](const std::string& type) { options.full = type == "full"; });
  flags.integer("--lora-r", lora.rank, {1, 4096}, "The adapter's rank (16)");
  flags.number("--lora-alpha", lora.alpha, {.above_lowest = true}, "Its output is scaled by alpha / rank (32)");
  flags.number("--lora-dropout", lora.dropout, {.highest = 1, .below_highest = true}, "Dropout on its input (0)");
  flags.action("--use-rslora", "Scale by alpha / sqrt(rank)", [&] { lora.rslora = true; });
  flags.list("--target-modules", "NAME", lora.target_modules, "Such as q_proj,v_proj (all seven projections)");
}

void add_optimizer_flags(Flags& flags, TrainSettings& settings) {
  Schedule& schedule = settings.schedule;
  flags.group("Optimizer");
  flags.number("--learning-rate", schedule.peak, kRate, format_text("The peak rate of AdamW ({:g})", schedule.peak));
  flags.number("--embedding-lr", settings.embedding_learning_rate, kRate, "The embedding's own peak rate");
  flags.choice("--lr-schedule", {"cosine", "constant", "linear", "cosine_with_restarts", "polynomial", "wsd"},
               "The shape after warm-up (cosine)", [&](const std::string& shape) { schedule.shape = shape; });
  flags.integer("--warmup-steps", schedule.warmup_steps, {0}, "Steps of linear warm-up (0)");
  flags.number("--warmup-ratio", schedule.warmup_ratio, kShare, "The same, as a share of all steps");
  flags.number("--min-lr", schedule.floor, kRate, "The rate that the schedule ends at (0; polynomial 1e-7)");
  flags.integer("--lr-cycles", schedule.cycles, {1}, "Cycles of cosine_with_restarts (1)");
  flags.number("--lr-power", schedule.power, {.above_lowest = true}, "The power of polynomial (1)");
  flags.number("--wsd-stable-ratio", schedule.stable_ratio, kShare, "The share of wsd at the peak (0.7)");
  flags.number("--weight-decay", settings.weight_decay, {0}, "Not applied to biases and norms (0.01)");
  flags.toggle("--no-embedding-decay", settings.decays_embedding, "Nor to the embedding", false);
  flags.number("--adam-beta1", settings.adam_beta1, {.highest = 1, .below_highest = true},
               "The decay of the first moment (0.9)");
  flags.number("--adam-beta2", settings.adam_beta2, {.highest = 1, .below_highest = true},
               format_text("And of the second ({})", settings.adam_beta2));
  flags.number("--max-grad-norm", settings.max_grad_norm, {0}, "Clip gradients to this norm; 0 is off (1)");
}

void add_run_flags(Flags& flags, TrainOptions& options) {
  flags.group("Run");
  flags.text("-o,--output", "DIR", options.output, "Where results and checkpoints go (output)");
  flags.toggle("--resume", options.resume, "Go on from the newest checkpoint in --output");
  flags.toggle("--overwrite", options.overwrite, "Replace the run in --output");
  flags.integer("--logging-steps", options.cadence.logging, {0}, "Steps between lines of metrics.jsonl (10)");
  flags.integer("--eval-steps", options.cadence.evaluation, {0}, "Steps between evaluations (100)");
  flags.integer("--save-steps", options.cadence.saving, {0}, "Steps between checkpoints (100)");
  flags.duration("--eval-every", options.cadence.evaluation_seconds, "Also evaluate after this long, such as 1h");
  flags.option("--save-every", "TIME", "Also save after this long", [&](const std::string& value) {
    // In mlx-lm this flag counts steps.
    if (value.find_first_of("smhd") == std::string::npos)
      throw InputError("it must be a time such as 90s or 30m; for steps, use --save-steps");
    options.cadence.saving_seconds = Flags::parse_duration(value);
  });
  flags.toggle("--eval-on-start", options.cadence.evaluates_first, "Also evaluate before the first step");
  flags.integer("--rollbacks", options.recovery.rollbacks, {0},
                "After divergence, go back to the last checkpoint with a lower rate, at most so often (0)");
  flags.number("--divergence-factor", options.recovery.factor, {.lowest = 1, .above_lowest = true},
               "A loss so many times the usual counts as that too");
  flags.text("--log-metrics", "FILE", options.metrics_copy, "Also write the metrics here when the run ends");
  flags.action("--gradient-checkpointing", "Always recompute activations (only if memory is short)",
               [&] { options.recompute = Recompute::Always; });
  flags.action("--no-gradient-checkpointing", "Never recompute them", [&] { options.recompute = Recompute::Never; });
  flags.action("--no-jit-compilation", "", [&] { options.model.compile = Compile::Off; });
}

void add_peer_flags(Flags& flags) {
  flags.without_effect("--no-sequence-packing", Takes::Nothing, "records are never padded and never see each other");
  flags.without_effect("--pack-max-seq-len", Takes::Value, "only --max-seq-len cuts a record");
  flags.without_effect("--no-adaptive-lr", Takes::Nothing, "the rate always follows its schedule");
  flags.without_effect("--gradient-checkpointing-layers", Takes::Value, "recomputation goes layer by layer");
  for (const char* name : {"--cut-cross-entropy", "--no-flash-attention", "--no-fused"}) {
    flags.without_effect(name, Takes::Nothing, "the fused kernels are always used");
  }
  for (const char* name : {"--no-metal-fused-optimizer", "--ane", "--no-ane"}) {
    flags.without_effect(name, Takes::Nothing, "it concerns Apple hardware");
  }
  flags.without_effect("--loss-scale", Takes::Value, "float16 finds its own scale, and other types need none");
  flags.unsupported("--double-quant", Takes::Nothing,
                    "scales are not quantized; --quantize affine4 is as small as nf4");
  flags.unsupported("--use-dora", Takes::Nothing, "adapters are plain LoRA");
  flags.unsupported("--optimizer", Takes::Value, "the optimizer is AdamW", {"adamw", "adam_w"});

  flags.unsupported("--distributed-peers", Takes::Value, "run the command once, with --hosts");
  flags.unsupported("--distributed-auto", Takes::Nothing, "name the machines with --hosts");
  flags.unsupported("--compression-strategy", Takes::Value, "gradients are sent as they are", {"none"});
}

void check_length(const Flags& flags, const TrainSettings& settings) {
  if (settings.time_budget == 0) return;
  if (settings.batching.max_steps > 0 || flags.given("--epochs"))
    throw InputError("--time-budget sets the run's length, so leave out --epochs and --max-steps");
  if (settings.schedule.warmup_steps > 0)
    throw InputError("with --time-budget, give --warmup-ratio and not --warmup-steps");
}

}  // namespace

std::optional<TrainOptions> parse_training(Invocation& call, TrainOptions options) {
  Flags& flags = call.flags;
  const Stage stage = options.settings.objective.stage;
  Batching& batching = options.settings.batching;
  std::string config_file;
  int64_t batch_size = batching.records_per_step;
  int64_t accumulation = 1;
  std::string quantization = "none";
  std::string block_size = "64";

  flags.text("-c,--config", "FILE", config_file, "Settings in YAML; flags win");
  add_model_flags(call, options.model);
  flags.repeated("--set", "KEY=VALUE", "A setting of the model's config, or of a router loss",
                 [&](const std::string& setting) { options.model.settings.push_back(setting); });
  add_data_flags(flags, options.dataset, options.data);
  flags.text("--eval-dataset", "FILE|DIR|ID", options.eval_dataset,
             "Records for the validation loss (a split of --dataset, if it has one)");
  flags.text("--eval-split", "NAME", options.eval_split, "Which split that is (valid)");
  flags.toggle("--no-eval", options.evaluates_own_split, "Do not use it", false);
  flags.toggle("--no-shuffle", batching.shuffle, "Take records in file order", false);
  flags.group("Steps");
  flags.integer("--batch-size", batch_size, {1}, format_text("Records in a step ({})", batch_size));
  flags.integer("--gradient-accumulation-steps", accumulation, {1}, "Multiplies --batch-size (1)");
  flags.integer("--tokens-per-step", batching.tokens_per_step, {1},
                "Take whole records up to this many tokens instead");
  flags.integer("--epochs", batching.epochs, {1, 1e6}, "Passes over the data (1)");
  flags.integer("--max-steps", batching.max_steps, {1}, "Run this many steps instead");
  flags.duration("--time-budget", options.settings.time_budget,
                 "Or run this long, such as 72h; the schedule follows the clock");
  const std::function<void()> complete_stage = add_stage_flags(flags, options);
  if (stage != Stage::Pretraining) {
    add_adapter_flags(flags, options);
    flags.choice("--quantization", {"none", "nf4", "fp4", "int8"}, "QLoRA on quantized layers",
                 [&](const std::string& name) { quantization = name; });
    flags.choice("--quant-block-size", {"32", "64", "128"}, "The weights that share a scale there (64)",
                 [&](const std::string& size) { block_size = size; });
  }
  add_optimizer_flags(flags, options.settings);
  add_run_flags(flags, options);
  RankFlags ranks(call, options.model, stage == Stage::Grpo ? RankFlags::Use::None : RankFlags::Use::Replicas);
  add_peer_flags(flags);
  if (!call.parse()) return std::nullopt;
  if (!config_file.empty()) apply_train_config(config_file, flags);
  complete_stage();
  require(options.model.model, "--model");
  if (options.records.empty() && options.dataset.paths.empty()) throw InputError("--dataset is required");
  if (!options.evaluates_own_split && !(options.eval_dataset + options.eval_split).empty())
    throw InputError("--no-eval leaves no use for --eval-dataset or --eval-split");
  require(options.output, "--output");
  check_length(flags, options.settings);
  if (options.recovery.factor > 0 && options.recovery.rollbacks == 0)
    throw InputError("--divergence-factor needs --rollbacks");
  batching.records_per_step = batch_size * accumulation;
  batching.seed = options.model.seed;
  if (Precision& precision = options.model.precision; quantization != "none") {
    if (!precision.quantize.empty()) throw InputError("give either --quantize or --quantization, not both");
    precision.quantize = (quantization == "int8" ? "affine8" : quantization) + "-g" + block_size;
    precision.layers_only = true;
  }
  if (ranks.run_elsewhere()) return std::nullopt;
  options.replicas = ranks.group();
  return options;
}

}  // namespace ferrule::cli
