#include "plan/pass_planner.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "data/corpus.h"

namespace ferrule {
namespace {

// Sizes past these gain no speed, and only take memory.
struct UsefulSizes {
  int64_t micro_tokens;
  int64_t logit_bytes;
};
constexpr UsefulSizes kOnCpu = {4096, int64_t{192} << 20};
constexpr UsefulSizes kOnGpu = {16384, int64_t{512} << 20};
constexpr int64_t kFewestHeadRows = 16;
// Only so many sequences of a long run are looked at; later steps are split to the same limit.
constexpr size_t kSurveyedSequences = 1 << 20;

int64_t longest_sequence(const Dataset& data) {
  return data.corpus ? data.corpus->window_length() : longest_run(all_sequences(data));
}

std::vector<Step> survey_steps(StepOrder& order) {
  constexpr size_t kCorpusSteps = 16;  // which are read for it, and all alike
  std::vector<Step> steps;
  StepOrder::Cursor cursor;
  for (size_t seen = 0; std::ssize(steps) < order.total_steps() && seen < kSurveyedSequences;) {
    seen += steps.emplace_back(order.next(cursor)).sequences.size();
    if (steps.back().windows && steps.size() == kCorpusSteps) break;
  }
  return steps;
}

std::vector<int64_t> commonest_sizes(const Context& context, const std::vector<Step>& steps, int64_t micro_tokens,
                                     const StepShare& share) {
  std::map<int64_t, int64_t> uses;
  for (const Step& step : steps) {
    for (const std::vector<size_t>& indices : own_micro_batches(step.sequences, micro_tokens, share)) {
      int64_t tokens = 0;
      for (const size_t index : indices) tokens += std::ssize(step.sequences[index]->ids);
      ++uses[context.bucket(tokens)];
    }
  }
  std::vector<int64_t> sizes;
  sizes.reserve(uses.size());
  for (const auto& [size, count] : uses) sizes.push_back(size);
  std::ranges::stable_sort(sizes, std::greater(), [&](int64_t size) { return uses[size]; });
  sizes.resize(std::min(sizes.size(), Stream::kMaxGraphs / 2));
  return sizes;
}

// From the fastest to the smallest.
std::vector<PassPlan> candidates(Runtime& runtime, int64_t wanted_tokens, int64_t longest, Recompute recompute) {
  const UsefulSizes useful = runtime.device().info().accelerator ? kOnGpu : kOnCpu;
  const auto row_bytes = runtime.model().vocab_size() * static_cast<int64_t>(size_of(runtime.dtype()));
  const int64_t head_rows = std::max(kFewestHeadRows, useful.logit_bytes / row_bytes / 64 * 64);
  const int64_t largest = std::max(longest, std::min(wanted_tokens, useful.micro_tokens));

  std::vector<PassPlan> plans;
  for (const bool recomputed : {false, true}) {
    if (recompute == (recomputed ? Recompute::Never : Recompute::Always)) continue;
    plans.push_back({largest, head_rows, recomputed});
    for (int64_t tokens = largest; tokens > longest;) {
      tokens = std::max(longest, tokens * 7 / 8);
      plans.push_back({tokens, std::min(head_rows, round_up<int64_t>(ceil_div<int64_t>(tokens, 2), 64)), recomputed});
    }
    for (int64_t rows = plans.back().head_rows / 2; rows >= kFewestHeadRows; rows /= 2)
      plans.push_back({longest, rows, recomputed});
  }
  for (PassPlan& plan : plans) plan.longest = longest;
  return plans;
}

// Samples are generated in smaller groups as micro-batches shrink, and at last one by one.
void plan_samples(std::vector<PassPlan>& plans, int64_t most) {
  for (PassPlan& plan : plans) plan.samples = ceil_div(most * plan.micro_tokens, plans.front().micro_tokens);
  while (plans.back().samples > 1) {
    const PassPlan smallest = plans.back();
    plans.emplace_back(smallest).samples /= 2;
  }
}

std::vector<PassPlan> training_candidates(Runtime& runtime, const TrainingNeeds& needs,
                                          const std::vector<Step>& steps) {
  const ObjectiveSettings& objective = needs.settings.objective;
  const bool samples = objective.stage == Stage::Grpo;
  int64_t longest = std::max(longest_sequence(needs.data),
                             needs.evaluation_data != nullptr ? longest_sequence(*needs.evaluation_data) : 0);
  if (samples) longest += std::clamp<int64_t>(runtime.max_context() - longest, 1, objective.grpo.max_tokens);
  int64_t largest_step = needs.data.corpus ? needs.settings.batching.records_per_step * longest : 0;
  for (const Step& step : steps)
    largest_step = std::max(largest_step, samples ? std::ssize(step.records) * objective.grpo.samples * longest
                                                  : token_count(step.sequences));

  const int64_t largest_share = std::min(largest_step, largest_step / needs.share.ranks + longest);
  std::vector<PassPlan> plans = candidates(runtime, largest_share, longest, needs.recompute);
  if (samples)
    plan_samples(plans, std::min<int64_t>(largest_step / longest, runtime.device().info().accelerator ? 256 : 64));
  if (const auto& plan = needs.preferred; plan && plan->micro_tokens >= longest &&
                                          needs.recompute != (plan->recompute ? Recompute::Never : Recompute::Always)) {
    plans.insert(plans.begin(), *plan)->longest = longest;
  }
  // These losses depend on which tokens share a micro-batch, so that is no choice of the planner's.
  if (const RouterLossSettings& router = needs.settings.router_losses; router.any()) {
    for (PassPlan& plan : plans) plan.micro_tokens = std::max(longest, std::min(router.micro_tokens, largest_step));
    plans.erase(std::ranges::unique(plans).begin(), plans.end());
  }
  return plans;
}

PlannedPasses finish(Runtime& runtime, const PassPlan& plan, MemoryPlan memory) {
  memory.choices =
      format_text("micro-batches of up to {} tokens{}", plan.micro_tokens, plan.recompute ? " and recomputation" : "");
  memory.advice += format_text("{}a --max-seq-len below the longest record's {} tokens, or a smaller model",
                               runtime.dtype() == DType::F32 ? "--dtype bfloat16, " : "", plan.longest);
  return {plan, std::move(memory)};
}

}  // namespace

PlannedPasses plan_training(Runtime& runtime, const TrainingNeeds& needs) {
  const std::vector<Step> steps = survey_steps(needs.order);
  const std::vector<PassPlan> plans = training_candidates(runtime, needs, steps);
  // How long samples will be is not known.
  const bool sizes_known = needs.settings.objective.stage != Stage::Grpo;
  std::vector<int64_t> graph_sizes;
  const auto [way, memory] = runtime.choose(plans.size(), [&](Context& context, size_t index) {
    const PassPlan& plan = plans[index];
    if (context.stream().captures() && sizes_known)
      graph_sizes = commonest_sizes(context, steps, plan.micro_tokens, needs.share);
    Trainer trainer(context, runtime.model(), runtime.dtype(), needs.settings, needs.order, plan);
    trainer.dry_run(std::span(&plan.micro_tokens, 1), needs.evaluation_data != nullptr);
    // A looped model has other graphs once it halts.
    return sizes_known ? graph_sizes.size() * (runtime.model().routing().loops > 0 ? 2 : 1) : Stream::kMaxGraphs / 2;
  });
  PlannedPasses planned = finish(runtime, plans[way], memory);
  if (needs.settings.router_losses.any()) planned.memory.advice += ", or a lower --set micro_tokens";
  planned.graph_sizes = graph_sizes;
  return planned;
}

PlannedPasses plan_evaluation(Runtime& runtime, const Dataset& data) {
  const int64_t longest = longest_sequence(data);
  const std::vector<PassPlan> plans = candidates(runtime, token_count(all_sequences(data)), longest, Recompute::Never);
  const auto [way, memory] = runtime.choose(plans.size(), [&](Context& context, size_t index) {
    Passes(context, runtime.model(), runtime.dtype(), plans[index], {}).dry_run(plans[index].micro_tokens, false);
    return 1;
  });
  return finish(runtime, plans[way], memory);
}

}  // namespace ferrule
