// GRPO, with one update for each batch of samples. The ratio to the sampling policy is then 1, and nothing is clipped.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/os.h"
#include "generate/generation.h"
#include "generate/scheduler.h"
#include "train/objective.h"
#include "train/rewards.h"

namespace ferrule {
namespace {

struct Spread {
  explicit Spread(std::span<const double> values) {
    const auto count = static_cast<double>(values.size());
    mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
    for (const double value : values) deviation += (value - mean) * (value - mean);
    deviation = std::sqrt(deviation / std::max(1.0, count - 1));
  }

  double mean = 0;
  double deviation = 0;
};

GenerationPlan generation_plan(const PassPlan& plan, bool on_host) {
  return {.context = plan.longest,
          .cache_blocks = plan.samples * ceil_div(plan.longest, kernel::kCacheBlockTokens) + 1,
          .sequences = plan.samples,
          .step_tokens = std::max(2 * plan.samples, std::min<int64_t>(plan.micro_tokens, on_host ? 1024 : 4096)),
          .resume_points = 1};
}

class Grpo final : public Objective {
 public:
  Grpo(Passes& passes, const ObjectiveSettings& settings, Context& context, const Model& model, DType dtype,
       const PassPlan& plan)
      : passes_(passes),
        settings_(settings.grpo),
        beta_(settings.beta),
        at_once_(plan.samples),
        scheduler_(context, model, dtype, generation_plan(plan, !context.workspace().device().info().accelerator)) {}

  void dry_run() override { scheduler_.dry_run(); }

  Measured measure(const Step& records, const TrainingStep* step) override {
    const int64_t group =
        step != nullptr ? settings_.samples : settings_.evaluation_samples.value_or(settings_.samples);
    // Every evaluation has the same draws, so that they differ by the weights alone.
    const uint64_t key = random_key(step != nullptr ? step->key : settings_.sampling.seed, "samples");
    const std::vector<Sample> samples = draw(records.records, group, key);
    const std::vector<double> rewards = settings_.rewards->of(samples);

    Measured measured;
    const double each = 1 / static_cast<double>(samples.size());
    for (size_t i = 0; i < samples.size(); ++i) {
      measured.tokens += std::ssize(samples[i].record->sequences[0].ids) + std::ssize(samples[i].ids);
      measured.figures["reward"] += each * rewards[i];
      measured.figures["reward_std"] += each * Spread(std::span(rewards).subspan(i / group * group, group)).deviation;
      measured.figures["completion_length"] += each * static_cast<double>(samples[i].ids.size());
      measured.figures["truncated"] += samples[i].finished ? 0 : each;
    }
    if (step != nullptr) learn(samples, rewards, *step, measured);
    return measured;
  }

 private:
  std::vector<Generation> generate_all(const std::vector<GenerationRequest>& requests) {
    std::vector<Generation> generations = generate(scheduler_, requests);
    if (os::stop_requested()) throw Interrupted("stopped");
    return generations;
  }

  std::vector<Sample> draw(std::span<const Record* const> records, int64_t group, uint64_t key) {
    scheduler_.forget_cache();
    std::vector<Sample> samples;
    while (!records.empty()) {
      const auto some = records.first(std::clamp<size_t>(at_once_ / group, 1, records.size()));
      records = records.subspan(some.size());
      std::vector<GenerationRequest> prompts;
      std::vector<GenerationRequest> requests;
      for (const Record* record : some) {
        prompts.push_back({record->sequences[0].ids, {.temperature = 0}, 1});
        for (int64_t i = 0; i < group; ++i) {
          requests.push_back({record->sequences[0].ids, settings_.sampling, settings_.max_tokens, settings_.stop_ids});
          requests.back().sampling.seed = random_bits(key, samples.size() + requests.size());
        }
      }
      // This leaves each prompt in the cache, where all its samples find it.
      if (group > 1) generate_all(prompts);
      int64_t index = 0;
      for (Generation& generation : generate_all(requests))
        samples.push_back(
            {some[index++ / group], std::move(generation.tokens), generation.ending == Ending::StopToken});
    }
    return samples;
  }

  double advantage(std::span<const double> rewards, size_t index) const {
    const auto size = static_cast<size_t>(settings_.samples);
    const Spread own(rewards.subspan(index / size * size, size));
    if (settings_.scaling == GrpoSettings::Scaling::None) return rewards[index] - own.mean;
    const bool by_group = settings_.scaling == GrpoSettings::Scaling::ByGroup;
    return (rewards[index] - own.mean) / ((by_group ? own : Spread(rewards)).deviation + 1e-4);
  }

  // For each sample, the weight of one of its tokens in the loss.
  std::vector<double> token_shares(std::span<const Sample> samples) const {
    const auto counts = [&](const Sample& sample) { return sample.finished || !settings_.ignores_truncated; };
    double all_tokens = 0;
    for (const Sample& sample : samples) all_tokens += counts(sample) ? static_cast<double>(sample.ids.size()) : 0;
    std::vector<double> shares;
    for (const Sample& sample : samples) {
      const std::array divisors = {all_tokens, static_cast<double>(samples.size() * sample.ids.size()),
                                   static_cast<double>(samples.size() * settings_.max_tokens)};
      shares.push_back(counts(sample) ? 1 / divisors.at(static_cast<size_t>(settings_.divisor)) : 0);
    }
    return shares;
  }

  void learn(std::span<const Sample> samples, std::span<const double> rewards, const TrainingStep& step,
             Measured& measured) {
    std::vector<Sequence> answered;
    for (const Sample& sample : samples) {
      Sequence& sequence = answered.emplace_back(sample.record->sequences[0]);
      sequence.ids.insert(sequence.ids.end(), sample.ids.begin(), sample.ids.end());
      sequence.trained.resize(sequence.ids.size(), 1);
    }
    Sequences sequences;
    for (const Sequence& sequence : answered) sequences.push_back(&sequence);
    const auto temperature = static_cast<float>(settings_.sampling.temperature);
    const bool penalized = beta_ > 0;
    const Scores reference = penalized ? passes_.run(sequences, {&step, temperature, true}) : Scores{};
    const std::vector<double> shares = token_shares(samples);

    double loss = 0;
    double divergence = 0;
    const auto weigh = [&](size_t first, size_t end, const Scores& scores, std::span<float> weights) {
      for (size_t index = first; index < end; ++index) {
        const double gain = advantage(rewards, index);
        for (size_t i = scores.starts[index]; i < scores.starts[index + 1]; ++i) {
          const double gap = penalized ? reference.values[i] - scores.values[i] : 0;
          weights[i] =
              static_cast<float>(shares[index] * (gain + beta_ * (settings_.corrects_kl ? gap : std::expm1(gap))));
          loss += shares[index] * (beta_ * (std::expm1(gap) - gap) - gain);
          divergence += (std::expm1(gap) - gap) / static_cast<double>(weights.size());
        }
      }
    };
    measured.router_losses = passes_.run(sequences, {&step, temperature, false, weigh, penalized}).router_losses;
    measured.loss = loss;
    if (penalized) measured.figures["kl"] = divergence;
  }

  Passes& passes_;
  GrpoSettings settings_;
  double beta_;
  int64_t at_once_;
  Scheduler scheduler_;
};

}  // namespace

std::unique_ptr<Objective> make_grpo(Passes& passes, const ObjectiveSettings& settings, Context& context,
                                     const Model& model, DType dtype, const PassPlan& plan) {
  return std::make_unique<Grpo>(passes, settings, context, model, dtype, plan);
}

}  // namespace ferrule
