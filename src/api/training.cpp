#include <ferrule/training.h>

#include <algorithm>
#include <utility>

#include "api/call.h"
#include "jobs/tables/training.h"
#include "jobs/train_job.h"
#include "settings/command_line.h"

namespace ferrule::api {
namespace {

RewardOptions::Function reward_function(const v1::TrainOptions& given, Call& call) {
  return
      [&](std::span<const Sample> samples, std::span<const std::string> prompts, std::span<const std::string> texts) {
        std::vector<v1::Completion> completions;
        for (size_t i = 0; i < samples.size(); ++i)
          completions.push_back({samples[i].record->json, prompts[i], texts[i], samples[i].ids, samples[i].finished});
        std::vector<double> rewards;
        call.require([&] { rewards = given.rewards(completions); });
        return rewards;
      };
}

std::vector<v1::ScoredRecord> scored_records(const Step& step, const Scores& scores) {
  std::vector<v1::ScoredRecord> records;
  auto next = scores.values.begin();
  for (const Record* record : step.records) {
    v1::ScoredRecord& scored = records.emplace_back(v1::ScoredRecord{.line = record->line});
    for (const Sequence& sequence : record->sequences) {
      for (size_t at = 0; at < sequence.ids.size(); ++at) {
        if (sequence.trained[at] != 0) scored.token_ids.push_back(sequence.ids[at]);
      }
    }
    scored.log_probs = v1::Tensor(std::vector<double>(next, next + std::ssize(scored.token_ids)));
    next += std::ssize(scored.token_ids);
  }
  return records;
}

CustomLoss loss_function(const v1::TrainOptions& given, Call& call) {
  return [&](const Step& step, const Scores& scores, std::span<float> derivatives) {
    const std::vector<v1::ScoredRecord> records = scored_records(step, scores);
    std::vector<v1::Tensor> inputs;
    for (const v1::ScoredRecord& record : records) inputs.push_back(record.log_probs);
    v1::Tensor loss = 0;
    call.require([&] { loss = given.loss(records); });
    if (loss.size() != 1) throw StepError("the loss has {} elements; take their mean or sum", loss.size());
    std::ranges::copy(v1::concatenate(v1::gradients(loss, inputs)).values(), derivatives.begin());
    return loss.item();
  };
}

TrainOptions engine_options(const v1::TrainOptions& given, Call& call) {
  const std::optional<Stage> stage = stage_named(given.stage);
  if (!stage) throw InputError("the stage '{}' is none of train, pretrain, dpo, orpo, distill and grpo", given.stage);
  if (given.rewards && stage != Stage::Grpo) throw InputError("rewards are for the stage grpo, not {}", given.stage);
  if (given.loss && stage != Stage::Supervised) throw InputError("a loss is for the stage train, not {}", given.stage);
  TrainingTable training(*stage);
  TrainOptions& options = training.options;
  options.records = given.records;
  options.eval_records = given.eval_records;
  if (given.rewards) options.rewards.function = reward_function(given, call);
  if (given.loss) options.settings.objective.custom_loss = loss_function(given, call);
  if (parse_flags(training.table, given.flags, given.stage)) throw InputError("--help trains nothing");
  training.complete();
  require_one_process(training.ranks);
  return std::move(options);
}

}  // namespace
}  // namespace ferrule::api

namespace ferrule::v1 {

TrainResult train(const TrainOptions& options) {
  api::Call call(options.cancelled);
  return call.run([&] {
    TrainJob job(api::engine_options(options, call));
    const ferrule::TrainResult result = job.run([&](const TrainProgress& now) {
      if (options.on_step) call.shield([&] { options.on_step({now.step, now.share, now.loss, now.tokens_per_s}); });
    });
    return TrainResult{result.output, result.state.step, result.record.last_loss, result.record.eval_loss,
                       result.tokens_per_s()};
  });
}

}  // namespace ferrule::v1
