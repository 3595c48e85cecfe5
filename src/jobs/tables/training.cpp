#include "jobs/tables/training.h"

#include <utility>

#include "core/error.h"
#include "jobs/tables/common.h"
#include "jobs/tables/config_file.h"
#include "jobs/tables/stages.h"

namespace ferrule {
namespace {

using settings::Changes;
using settings::Path;
using settings::Range;
using settings::Setting;
using settings::Table;
using settings::Takes;
using enum settings::PeerFlag::Answer;

constexpr Range kShare = {0, 1};
constexpr Range kBelowOne = {.highest = 1, .below_highest = true};
constexpr Range kRate = {0, 3e38};

void add_evaluation_settings(Table& table, TrainOptions& options) {
  table.group("Evaluation", Changes::Nothing);
  const auto set_dataset = [&](const std::string& path) {
    if (!options.eval_dataset.empty()) throw InputError("it can be given only once; put the files in one folder");
    options.eval_dataset = path;
  };
  table.add("--eval-dataset", "FILE|DIR|ID", "Records for the validation loss", Takes::Repeated, set_dataset)
      .read_by([&] { return options.eval_dataset; })
      .naming(Path::Data)
      .by_default("a split of --dataset, if it has one");
  table.text("--eval-split", "NAME", options.eval_split, "Which split that is").by_default("valid");
  table.toggle("--no-eval", options.evaluates_own_split, "Do not use it", false);
  table.integer("--eval-steps", options.cadence.evaluation, {0}, "Steps between evaluations");
  table.duration("--eval-every", options.cadence.evaluation_seconds, "Also evaluate after this long, such as 1h");
  table.toggle("--eval-on-start", options.cadence.evaluates_first, "Also evaluate before the first step");
  table.integer("--early-stopping-patience", options.keeping.patience, {1},
                "End the run after so many evaluations in a row without a gain");
  table.toggle("--load-best-model-at-end", options.keeping.ends_with_best,
               "The result is the best checkpoint, and not the last step");
}

void add_step_settings(Table& table, TrainOptions& options) {
  Batching& batching = options.settings.batching;
  table.group("Steps");
  table.integer("--batch-size", options.batch_size, {1}, "Records in a step").through("records_per_step");
  table.integer("--gradient-accumulation-steps", options.accumulation, {1}, "Multiplies --batch-size")
      .through("records_per_step");
  table.integer("--tokens-per-step", batching.tokens_per_step, {1},
                "Take whole records up to this many tokens instead");
  table.integer("--epochs", batching.epochs, {1, 1e6}, "Passes over the data").through("total_steps");
  table.integer("--max-steps", batching.max_steps, {1}, "Run this many steps instead").through("total_steps");
  table.duration("--time-budget", options.settings.time_budget,
                 "Or run this long, such as 72h; the schedule follows the clock");
  table.toggle("--no-shuffle", batching.shuffle, "Take records in file order", false);
}

// A continued adapter brings its own values, so a checkpoint stores those that are in effect.
void add_adapter_settings(Table& table, TrainOptions& options) {
  LoraOptions& lora = options.lora;
  table.group("What is trained");
  table.named("--fine-tune-type", {"lora", "full"}, options.full, "An adapter or all weights");
  table.integer("--lora-r", lora.rank, {1, 4096}, "The adapter's rank")
      .by_default(std::to_string(LoraOptions::kDefaultRank))
      .through("lora_r");
  table.number("--lora-alpha", lora.alpha, {.above_lowest = true}, "Its output is scaled by alpha / rank")
      .by_default(format_text("{}", LoraOptions::kDefaultAlpha))
      .through("lora_alpha");
  table.number("--lora-dropout", lora.dropout, kBelowOne, "Dropout on its input")
      .by_default("0")
      .through("lora_dropout");
  table.action("--use-rslora", "Scale by alpha / sqrt(rank)", [&] { lora.rslora = true; }).through("use_rslora");
  table.list("--target-modules", "NAME", lora.target_modules, "Such as q_proj,v_proj")
      .by_default("all seven projections")
      .through("target_modules");
  table.choice("--quantization", {"none", "nf4", "fp4", "int8"}, options.quantization, "QLoRA on quantized layers")
      .through("quantization");
  table
      .choice("--quant-block-size", {"32", "64", "128"}, options.quantization_block,
              "The weights that share a scale there")
      .through("quantization");
}

void add_optimizer_settings(Table& table, TrainSettings& train) {
  Schedule& schedule = train.schedule;
  table.group("Optimizer");
  table.number("--learning-rate", schedule.peak, kRate, "The peak rate of AdamW");
  table.number("--embedding-lr", train.embedding_learning_rate, kRate, "The embedding's own peak rate");
  table.choice("--lr-schedule", {"cosine", "constant", "linear", "cosine_with_restarts", "polynomial", "wsd"},
               schedule.shape, "The shape after warm-up");
  table.integer("--warmup-steps", schedule.warmup_steps, {0}, "Steps of linear warm-up");
  table.number("--warmup-ratio", schedule.warmup_ratio, kShare, "The same, as a share of all steps");
  table.number("--min-lr", schedule.floor, kRate, "The rate that the schedule ends at")
      .by_default("0; polynomial 1e-7");
  table.integer("--lr-cycles", schedule.cycles, {1}, "Cycles of cosine_with_restarts");
  table.number("--lr-power", schedule.power, {.above_lowest = true}, "The power of polynomial");
  table.number("--wsd-stable-ratio", schedule.stable_ratio, kShare, "The share of wsd at the peak");
  table.number("--weight-decay", train.weight_decay, {0}, "Not applied to biases and norms");
  table.toggle("--no-embedding-decay", train.decays_embedding, "Nor to the embedding", false);
  table.number("--adam-beta1", train.adam_beta1, kBelowOne, "The decay of the first moment");
  table.number("--adam-beta2", train.adam_beta2, kBelowOne, "And of the second");
  table.number("--max-grad-norm", train.max_grad_norm, {0}, "Clip gradients to this norm; 0 is off");
}

void add_run_settings(Table& table, TrainOptions& options) {
  table.group("Run", Changes::Nothing);
  table.text("-o,--output", "DIR", options.output, "Where results and checkpoints go").naming(Path::Place);
  table.toggle("--resume", options.resume, "Go on from the newest checkpoint in --output");
  table.toggle("--overwrite", options.overwrite, "Replace the run or the model in --output");
  table.integer("--logging-steps", options.cadence.logging, {0}, "Steps between lines of metrics.jsonl");
  table.integer("--save-steps", options.cadence.saving, {0}, "Steps between checkpoints");
  table.option("--save-every", "TIME", "Also save after this long", [&](const std::string& value) {
    // In mlx-lm this flag counts steps.
    if (value.find_first_of("smhd") == std::string::npos)
      throw InputError("it must be a time such as 90s or 30m; for steps, use --save-steps");
    options.cadence.saving_seconds = settings::parse_duration(value);
  });
  table.integer("--save-total-limit", options.keeping.limit, {0},
                "Checkpoints to keep, the newest and the best always among them; 0 keeps all");
  table.integer("--rollbacks", options.recovery.rollbacks, {0},
                "After divergence, go back to the last checkpoint with a lower rate, at most so often");
  table.number("--divergence-factor", options.recovery.factor, {.lowest = 1, .above_lowest = true},
               "A loss so many times the usual counts as that too");
  table.text("--log-metrics", "FILE", options.metrics_copy, "Also write the metrics here when the run ends")
      .naming(Path::Place);
  table.action("--gradient-checkpointing", "Always recompute activations (only if memory is short)",
               [&] { options.recompute = Recompute::Always; });
  table.action("--no-gradient-checkpointing", "Never recompute them", [&] { options.recompute = Recompute::Never; });
  table.action("--no-jit-compilation", "", [&] { options.model.compile = Compile::Off; });
}

void add_peer_flags(Table& table) {
  table.peers({
      {{"--no-sequence-packing"}, Takes::Nothing, Notice, "records are never padded and never see each other"},
      {{"--pack-max-seq-len"}, Takes::Value, Notice, "only --max-seq-len cuts a record"},
      {{"--no-adaptive-lr"}, Takes::Nothing, Notice, "the rate always follows its schedule"},
      {{"--gradient-checkpointing-layers"}, Takes::Value, Notice, "recomputation goes layer by layer"},
      {{"--cut-cross-entropy", "--no-flash-attention", "--no-fused"},
       Takes::Nothing,
       Notice,
       "the fused kernels are always used"},
      {{"--no-metal-fused-optimizer", "--ane", "--no-ane"}, Takes::Nothing, Notice, "it concerns Apple hardware"},
      {{"--loss-scale"}, Takes::Value, Notice, "float16 finds its own scale, and other types need none"},
      {{"--double-quant"}, Takes::Nothing, Refusal, "scales are not quantized; --quantize affine4 is as small as nf4"},
      {{"--use-dora"}, Takes::Nothing, Refusal, "adapters are plain LoRA"},
      {{"--optimizer"}, Takes::Value, Refusal, "the optimizer is AdamW", {"adamw", "adam_w"}},
      {{"--distributed-peers"}, Takes::Value, Refusal, "run the command once, with --hosts"},
      {{"--distributed-auto"}, Takes::Nothing, Refusal, "name the machines with --hosts"},
      {{"--compression-strategy"}, Takes::Value, Refusal, "gradients are sent as they are", {"none"}},
  });
}

void check_length(Table& table, const TrainSettings& train) {
  if (train.time_budget == 0) return;
  // The flag wins over a config file's epochs, which pMetal's files always have.
  if (train.batching.max_steps > 0 || table.at("--epochs").origin == Setting::Origin::CommandLine)
    throw InputError("--time-budget sets the run's length, so leave out --epochs and --max-steps");
  if (train.schedule.warmup_steps > 0)
    throw InputError("with --time-budget, give --warmup-ratio and not --warmup-steps");
}

void check_sources(const TrainOptions& options) {
  settings::require(options.model.model, "--model");
  if (options.records.empty()) require_dataset(options.dataset);
  if ((!options.records.empty() && !options.dataset.paths.empty()) ||
      (!options.eval_records.empty() && !options.eval_dataset.empty()))
    throw InputError("give either records or a path to them, not both");
  if (!options.evaluates_own_split && (!options.eval_dataset.empty() || !options.eval_split.empty()))
    throw InputError("--no-eval leaves no use for --eval-dataset or --eval-split");
}

}  // namespace

std::optional<Stage> stage_named(std::string_view command) {
  const auto* const found = std::ranges::find(kStageNames, command);
  if (found == kStageNames.end()) return std::nullopt;
  return static_cast<Stage>(found - kStageNames.begin());
}

TrainingTable::TrainingTable(Stage stage) : TrainingTable(stage_defaults(stage)) {}

TrainingTable::TrainingTable(TrainOptions given) : options(std::move(given)) {
  table.text("-c,--config", "FILE", options.config_file, "Settings in YAML; flags win").naming(Path::File).harmless();
  add_model_settings(table, options.model);
  table.group("Model");
  table.repeated("--set", "KEY=VALUE", options.model.settings, "A setting of the model's config, or of a router loss");
  add_data_settings(table, options.dataset, options.data);
  add_step_settings(table, options);
  add_stage_settings(table, options);
  if (options.settings.objective.stage != Stage::Pretraining) add_adapter_settings(table, options);
  add_optimizer_settings(table, options.settings);
  add_evaluation_settings(table, options);
  add_run_settings(table, options);
  add_rank_settings(table, ranks, rank_use(), false);
  add_peer_flags(table);
}

RankUse TrainingTable::rank_use() const {
  return options.settings.objective.stage == Stage::Grpo ? RankUse::None : RankUse::Replicas;
}

void TrainingTable::complete() {
  if (!options.config_file.empty()) apply_config_file(options.config_file, table);
  complete_stage(table, options);
  table.check();
  check_sources(options);
  settings::require(options.output, "--output");
  if (options.resume && options.overwrite) throw InputError("give either --resume or --overwrite, not both");
  check_length(table, options.settings);
  if (options.recovery.factor > 0 && options.recovery.rollbacks == 0)
    throw InputError("--divergence-factor needs --rollbacks");
  if (options.settings.objective.custom_loss && options.lora.dropout.value_or(0) > 0)
    throw InputError("a custom loss sees the model without dropout; leave out --lora-dropout");

  options.dataset.output = options.output;
  options.settings.batching.records_per_step = options.batch_size * options.accumulation;
  options.settings.batching.seed = options.model.seed;
  if (Precision& precision = options.model.precision; options.quantization != "none") {
    if (precision.quantizes()) throw InputError("give either --quantize or --quantization, not both");
    precision.quantize =
        (options.quantization == "int8" ? "affine8" : options.quantization) + "-g" + options.quantization_block;
    precision.layers_only = true;
  } else if (precision.quantize.empty() && !options.model.lora.empty() && table.given("--quantization")) {
    precision.quantize = "none";
  }
}

}  // namespace ferrule
