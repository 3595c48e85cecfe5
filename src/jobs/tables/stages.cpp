#include "jobs/tables/stages.h"

#include <array>

#include "core/error.h"
#include "settings/sampling.h"

namespace ferrule {
namespace {

using settings::Path;
using settings::require;
using settings::Table;
using settings::Takes;
using enum settings::PeerFlag::Answer;

constexpr settings::Range kSoftening = {1e-3, 1e3};

void add_pretraining_settings(Table& table, TrainOptions& options) {
  table
      .text("--model-config", "FILE", options.model.config_file,
            "A new model's config.json; --model goes on with an old one")
      .naming(Path::File)
      .through("model");
  table.text("--tokenizer", "DIR|ID", options.corpus.tokenizer, "The new model's tokenizer")
      .naming(Path::Model)
      .through("dataset");
  table.text("--shards", "DIR", options.corpus.shards, "Where tokenized text is kept")
      .by_default("shards in --output")
      .naming(Path::Place)
      .harmless();
  table
      .toggle("--no-document-masking", options.corpus.masks_documents, "Let the texts in a window see each other",
              false)
      .through("dataset");
  table.integer("--eval-tokens", options.corpus.evaluation_tokens, {1}, "At most so many tokens are evaluated")
      .harmless();
}

void complete_pretraining(const Table& table, TrainOptions& options) {
  table.refuse(
      {"--prompt-column", "--response-column", "--lora", "--quantize", "--allow-other-base", "--allow-special-tokens"},
      "pretraining trains all weights on all text");
  ModelOptions& model = options.model;
  const std::string& tokenizer = options.corpus.tokenizer;
  if (model.config_file.empty() && model.model.empty())
    throw InputError("--model-config and --tokenizer are required, or else --model");
  if (!model.model.empty() && (!model.config_file.empty() || !tokenizer.empty()))
    throw InputError("give either --model, or --model-config and --tokenizer");
  if (model.config_file.empty()) return;
  require(tokenizer, "--tokenizer");
  model.model = tokenizer;
}

void add_preference_settings(Table& table, ObjectiveSettings& objective) {
  const bool is_dpo = objective.stage == Stage::Dpo;
  table.number("--beta", objective.beta, {.above_lowest = true},
               is_dpo ? "The scale of the log-ratios" : "The weight of the odds ratio");
  if (is_dpo)
    return table.peers({{{"--loss-type"}, Takes::Value, Refusal, "the loss is the sigmoid one", {"sigmoid"}}});
  table.named("--nll", {"answer", "sequence"}, objective.orpo_trains_prompt, "What the likelihood term covers");
  table.number("--odds-scale", objective.orpo_odds_scale, {.above_lowest = true}, "Multiplies the log odds ratio");
}

void complete_preferences(const Table& table, const TrainOptions& options) {
  table.refuse({"--text-column", "--text-columns", "--response-column"}, "the answers are chosen and rejected");
  if (options.lora.dropout.value_or(0) > 0)
    throw InputError("preferences are compared without dropout; leave out --lora-dropout");
}

void add_distillation_settings(Table& table, TrainOptions& options) {
  kernel::Distillation& rule = options.settings.objective.distillation;
  table.text("--teacher", "DIR|ID", options.teacher, "A model with the same vocabulary")
      .naming(Path::Model)
      .through("teacher");
  table.text("--student", "DIR|ID", options.model.model, "The same as --model").naming(Path::Model).through("model");
  table.text("--teacher-quantize", "NAME", options.teacher_quantize, "As --quantize, for the teacher");
  table.number("--temperature", rule.temperature, kSoftening, "Softens both distributions");
  table.number("--alpha", rule.share, {0, 1}, "The teacher's share of the loss; the data has the rest");
  table.named("--loss-type", {"kl_divergence", "soft_cross_entropy", "jensen_shannon"}, rule.divergence,
              "How they are compared");
  table.peers({
      {{"--method"}, Takes::Value, Refusal, "the teacher runs beside the student", {"online"}},
      {{"--offline-top-k"}, Takes::Value, Refusal, "the teacher runs beside the student, and all its logits count"},
  });
}

void add_grpo_settings(Table& table, TrainOptions& options) {
  GrpoSettings& grpo = options.settings.objective.grpo;
  RewardOptions& rewards = options.rewards;
  // These two also decide how long a sample may be, and what it is compared with.
  for (const char* flag : {"--max-context", "--response-column"}) table.at(flag).effect.clear();
  table
      .repeated("--reward", "KIND", rewards.kinds,
                "number, regex:PATTERN, json-schema:FILE or exec:PROGRAM; several add up")
      .through("reward");
  const auto add_weights = [&rewards](const std::string& value) {
    for (const std::string& weight : settings::parse_list(value))
      rewards.weights.push_back(settings::parse_number(weight, {-1e6, 1e6}));
  };
  table.add("--reward-weights", "X", "One for each reward", Takes::List, add_weights)
      .read_by([&rewards] { return rewards.weights; })
      .by_default("1");
  table.duration("--reward-timeout", rewards.seconds, "What a program has for a step's samples").harmless();
  table.integer("--num-generations", grpo.samples, {2, 4096}, "Samples of each prompt");
  table.integer("--num-generations-eval", grpo.evaluation_samples, {1, 4096}, "The same, when evaluating").harmless();
  table.integer("--max-completion-length", grpo.max_tokens, {1}, "The longest sample");
  table.number("--temperature", grpo.sampling.temperature, kSoftening, "Of sampling, and of the loss");
  add_sampling_setting(table, settings::kTopK, grpo.sampling.top_k);
  add_sampling_setting(table, settings::kTopP, grpo.sampling.top_p);
  add_sampling_setting(table, settings::kMinP, grpo.sampling.min_p);
  table.number("--beta", options.settings.objective.beta, {0}, "The weight of the divergence from the starting model");
  table.toggle("--no-kl-correction", grpo.corrects_kl, "Differentiate that penalty's estimate as it stands", false);
  table.named("--loss-type", {"dapo", "grpo", "dr_grpo"}, grpo.divisor, "What the tokens' losses are divided by");
  table.named("--scale-rewards", {"group", "batch", "none"}, grpo.scaling, "Whose deviation divides the advantages");
  table.toggle("--mask-truncated-completions", grpo.ignores_truncated, "Do not train on samples that were cut");
  table.peers({
      {{"--num-iterations"}, Takes::Value, Refusal, "each batch of samples gives one update", {"1"}},
      {{"--epsilon"}, Takes::Value, Notice, "with one update for each batch of samples, nothing is clipped"},
      {{"--dapo"}, Takes::Nothing, Refusal, "there is no dynamic sampling; DAPO's divisor is the default --loss-type"},
      {{"--reasoning-rewards"}, Takes::Nothing, Refusal, "use --reward number and --reward regex:PATTERN"},
      {{"--reward-model"}, Takes::Value, Refusal, "run it from --reward exec:PROGRAM"},
  });
}

void complete_grpo(const Table& table, TrainOptions& options) {
  table.refuse({"--text-column", "--text-columns"}, "name the prompt's field with --prompt-column");
  table.refuse({"--tokens-per-step"}, "samples have no length before they are drawn; use --batch-size");
  if (options.rewards.kinds.empty() && !options.rewards.function) throw InputError("--reward is required");
  options.rewards.answer_column = options.data.response_column;
}

}  // namespace

TrainOptions stage_defaults(Stage stage) {
  TrainOptions options;
  TrainSettings& train = options.settings;
  train.objective.stage = stage;
  train.schedule.peak = std::array{2e-4, 5e-4, 1e-6, 1e-6, 2e-5, 1e-6}.at(static_cast<size_t>(stage));
  if (stage == Stage::Dpo || stage == Stage::Orpo) train.objective.beta = 0.1;
  if (stage == Stage::Pretraining) {
    options.full = true;
    options.batch_size = 16;
    train.adam_beta2 = 0.95;
  }
  return options;
}

void add_stage_settings(Table& table, TrainOptions& options) {
  const Stage stage = options.settings.objective.stage;
  table.group("This stage");
  if (stage == Stage::Pretraining) add_pretraining_settings(table, options);
  if (stage == Stage::Dpo || stage == Stage::Orpo) add_preference_settings(table, options.settings.objective);
  if (stage == Stage::Distillation) add_distillation_settings(table, options);
  if (stage == Stage::Grpo) add_grpo_settings(table, options);
}

void complete_stage(const Table& table, TrainOptions& options) {
  const Stage stage = options.settings.objective.stage;
  if (stage == Stage::Pretraining) complete_pretraining(table, options);
  if (stage == Stage::Dpo || stage == Stage::Orpo) complete_preferences(table, options);
  if (stage == Stage::Distillation) require(options.teacher, "--teacher");
  if (stage == Stage::Grpo) complete_grpo(table, options);
}

}  // namespace ferrule
