#include "cli/stage_flags.h"

#include <algorithm>
#include <memory>

#include "cli/shared_flags.h"
#include "core/error.h"

namespace ferrule::cli {
namespace {

using Takes = Flags::Takes;

constexpr Flags::Range kTemperature = {1e-3, 1e3};

void refuse_flags(const Flags& flags, std::initializer_list<const char*> names, const char* reason) {
  for (const char* name : names) {
    if (flags.given(name)) throw InputError("{} cannot be used here: {}", name, reason);
  }
}

std::function<void()> add_pretraining_flags(Flags& flags, TrainOptions& options) {
  const auto tokenizer = std::make_shared<std::string>();
  flags.text("--model-config", "FILE", options.model.config_file,
             "A new model's config.json; --model goes on with an old one");
  flags.text("--tokenizer", "DIR|ID", *tokenizer, "The new model's tokenizer");
  flags.text("--shards", "DIR", options.corpus.shards, "Where tokenized text is kept (shards in --output)");
  flags.toggle("--no-document-masking", options.corpus.masks_documents, "Let the texts in a window see each other",
               false);
  flags.integer("--eval-tokens", options.corpus.evaluation_tokens, {1},
                "At most so many tokens are evaluated (1048576)");
  return [&flags, &options, tokenizer] {
    refuse_flags(flags, {"--prompt-column", "--response-column", "--lora", "--quantize"},
                 "pretraining trains all weights on all text");
    ModelOptions& model = options.model;
    if (model.config_file.empty() && model.model.empty())
      throw InputError("--model-config and --tokenizer are required, or else --model");
    if (!model.model.empty() && (!model.config_file.empty() || !tokenizer->empty()))
      throw InputError("give either --model, or --model-config and --tokenizer");
    if (model.config_file.empty()) return;
    require(*tokenizer, "--tokenizer");
    model.model = *tokenizer;
  };
}

std::function<void()> add_preference_flags(Flags& flags, TrainOptions& options) {
  ObjectiveSettings& objective = options.settings.objective;
  flags.number(
      "--beta", objective.beta, {.above_lowest = true},
      objective.stage == Stage::Dpo ? "The scale of the log-ratios (0.1)" : "The weight of the odds ratio (0.1)");
  if (objective.stage == Stage::Orpo) {
    flags.named("--nll", {"answer", "sequence"}, objective.orpo_trains_prompt,
                "What the likelihood term covers (sequence)");
    flags.number("--odds-scale", objective.orpo_odds_scale, {.above_lowest = true},
                 "Multiplies the log odds ratio (1)");
  } else {
    flags.unsupported("--loss-type", Takes::Value, "the loss is the sigmoid one", {"sigmoid"});
  }
  return [&flags, &options] {
    refuse_flags(flags, {"--text-column", "--text-columns", "--response-column"},
                 "the answers are chosen and rejected");
    if (options.lora.dropout.value_or(0) > 0)
      throw InputError("preferences are compared without dropout; leave out --lora-dropout");
  };
}

std::function<void()> add_distillation_flags(Flags& flags, TrainOptions& options) {
  kernel::Distillation& rule = options.settings.objective.distillation;
  flags.text("--teacher", "DIR|ID", options.teacher, "A model with the same vocabulary");
  flags.text("--student", "DIR|ID", options.model.model, "The same as --model");
  flags.text("--teacher-quantize", "NAME", options.teacher_quantize, "As --quantize, for the teacher");
  flags.number("--temperature", rule.temperature, kTemperature, "Softens both distributions (2)");
  flags.number("--alpha", rule.share, {0, 1}, "The teacher's share of the loss; the data has the rest (0.5)");
  flags.named("--loss-type", {"kl_divergence", "soft_cross_entropy", "jensen_shannon"}, rule.divergence,
              "How they are compared");
  flags.unsupported("--method", Takes::Value, "the teacher runs beside the student", {"online"});
  flags.unsupported("--offline-top-k", Takes::Value, "the teacher runs beside the student, and all its logits count");
  return [&options] { require(options.teacher, "--teacher"); };
}

std::function<void()> add_grpo_flags(Flags& flags, TrainOptions& options) {
  GrpoSettings& grpo = options.settings.objective.grpo;
  RewardOptions& rewards = options.rewards;
  const auto weights = std::make_shared<std::vector<std::string>>();
  flags.repeated("--reward", "KIND", "number, regex:PATTERN, json-schema:FILE or exec:PROGRAM; several add up",
                 [&](const std::string& kind) { rewards.kinds.push_back(kind); });
  flags.list("--reward-weights", "X", *weights, "One for each reward (1)");
  flags.duration("--reward-timeout", rewards.seconds, "What a program has for a step's samples (60s)");
  flags.integer("--num-generations", grpo.samples, {2, 4096}, "Samples of each prompt (8)");
  flags.integer("--num-generations-eval", grpo.evaluation_samples, {1, 4096}, "The same, when evaluating");
  flags.integer("--max-completion-length", grpo.max_tokens, {1}, "The longest sample (512)");
  flags.number("--temperature", grpo.sampling.temperature, kTemperature, "Of sampling, and of the loss (1)");
  flags.integer("--top-k", grpo.sampling.top_k, {0}, "As in infer (0)");
  flags.number("--top-p", grpo.sampling.top_p, {0, 1}, "As in infer (1)");
  flags.number("--min-p", grpo.sampling.min_p, {0, 1}, "As in infer (0)");
  flags.number("--beta", options.settings.objective.beta, {0},
               "The weight of the divergence from the starting model (0)");
  flags.toggle("--no-kl-correction", grpo.corrects_kl, "Differentiate that penalty's estimate as it stands", false);
  flags.named("--loss-type", {"dapo", "grpo", "dr_grpo"}, grpo.divisor, "What the tokens' losses are divided by");
  flags.named("--scale-rewards", {"group", "batch", "none"}, grpo.scaling, "Whose deviation divides the advantages");
  flags.toggle("--mask-truncated-completions", grpo.ignores_truncated, "Do not train on samples that were cut");
  flags.unsupported("--num-iterations", Takes::Value, "each batch of samples gives one update", {"1"});
  flags.without_effect("--epsilon", Takes::Value, "with one update for each batch of samples, nothing is clipped");
  flags.unsupported("--dapo", Takes::Nothing,
                    "there is no dynamic sampling; DAPO's divisor is the default --loss-type");
  flags.unsupported("--reasoning-rewards", Takes::Nothing, "use --reward number and --reward regex:PATTERN");
  flags.unsupported("--reward-model", Takes::Value, "run it from --reward exec:PROGRAM");
  return [&flags, &options, weights] {
    refuse_flags(flags, {"--text-column", "--text-columns"}, "name the prompt's field with --prompt-column");
    refuse_flags(flags, {"--tokens-per-step"}, "samples have no length before they are drawn; use --batch-size");
    if (options.rewards.kinds.empty() && !options.rewards.function) throw InputError("--reward is required");
    options.rewards.answer_column = options.data.response_column;
    for (const std::string& weight : *weights) {
      try {
        options.rewards.weights.push_back(Flags::parse_number(weight, {-1e6, 1e6}));
      } catch (const InputError& error) {
        throw InputError("--reward-weights {}: {}", weight, error.what());
      }
    }
  };
}

}  // namespace

std::optional<Stage> stage_named(std::string_view command) {
  const auto* const found = std::ranges::find(kStageNames, command);
  if (found == kStageNames.end()) return std::nullopt;
  return static_cast<Stage>(found - kStageNames.begin());
}

TrainOptions stage_defaults(Stage stage) {
  TrainOptions options;
  TrainSettings& settings = options.settings;
  settings.objective.stage = stage;
  settings.schedule.peak = std::array{2e-4, 5e-4, 1e-6, 1e-6, 2e-5, 1e-6}.at(static_cast<size_t>(stage));
  if (stage == Stage::Dpo || stage == Stage::Orpo) settings.objective.beta = 0.1;
  if (stage == Stage::Pretraining) {
    options.full = true;
    settings.batching.records_per_step = 16;
    settings.adam_beta2 = 0.95;
  }
  return options;
}

std::function<void()> add_stage_flags(Flags& flags, TrainOptions& options) {
  const Stage stage = options.settings.objective.stage;
  if (stage == Stage::Supervised) return [] {};
  flags.group("This stage");
  if (stage == Stage::Pretraining) return add_pretraining_flags(flags, options);
  if (stage == Stage::Distillation) return add_distillation_flags(flags, options);
  return stage == Stage::Grpo ? add_grpo_flags(flags, options) : add_preference_flags(flags, options);
}

}  // namespace ferrule::cli
