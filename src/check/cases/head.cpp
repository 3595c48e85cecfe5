// What follows the last layer: losses, sampling and the optimizer.
#include <array>

#include "check/families.h"

namespace ferrule::check {
namespace {

int64_t vocabulary(const Trial& trial) { return trial.large ? 50021 : 1001; }

}  // namespace

void losses(Trial& trial) {
  using enum kernel::Divergence;
  constexpr int64_t kRows = 5;
  const int64_t size = vocabulary(trial);
  const auto student = [&](float soft_cap) {
    return kernel::TokenLogProbs{trial.random(kRows, size, 8), trial.indices(kRows, size, 397, -1),
                                 trial.random_f32(1, kRows, 64), trial.random_f32(1, kRows), soft_cap};
  };
  for (const float soft_cap : {0.0F, 5.0F}) trial.run(student(soft_cap));
  for (const auto divergence : {KullbackLeibler, CrossEntropy, JensenShannon})
    trial.run(kernel::DistilledScores{student(0), trial.random(kRows, size, 8), {divergence, 2, 0.5F}});
}

void sampling(Trial& trial) {
  constexpr int kAlternatives = kernel::SampleTokens::kMaxAlternatives;
  std::array<kernel::RowSampling, 3> settings = {
      {{}, {.key = 1, .temperature = 0.8F, .top_k = 40, .top_p = 0.9F}, {.key = 2, .temperature = 1, .mask = 0}}};
  for (kernel::RowSampling& row : settings) row.top_count = kAlternatives;
  settings[0].adjustments = 1;
  const std::array<kernel::LogitAdjustment, 1> adjustments = {{{.token = 17, .times_generated = -1, .bias = 30}}};
  const int64_t size = vocabulary(trial);
  const std::vector<uint32_t> odd_tokens(ceil_div<int64_t>(size, 32), 0xAAAAAAAA);
  trial.run(kernel::SampleTokens{.logits = trial.random_f32(3, size, 8),
                                 .settings = trial.bytes(DType::U8, 3, std::as_bytes(std::span(settings))),
                                 .adjustments = trial.bytes(DType::U8, 1, std::as_bytes(std::span(adjustments))),
                                 .masks = trial.bytes(DType::U32, 1, std::as_bytes(std::span(odd_tokens))),
                                 .tokens = trial.zeros(DType::I32, 1, 3),
                                 .log_probs = trial.random_f32(1, 3),
                                 .top_tokens = trial.zeros(DType::I32, 3, kAlternatives),
                                 .top_log_probs = trial.random_f32(3, kAlternatives)});
}

void optimizer(Trial& trial) {
  const Tensor gradient = trial.random_f32(1, trial.tokens() * trial.width());
  trial.run(kernel::SumSquares{gradient, trial.random_f32(1, 1)});
  trial.run(kernel::AdamW{.master = trial.like(gradient),
                          .gradient = gradient,
                          .m = trial.like(gradient),
                          .v = trial.floats(DType::F32, 1, std::vector<float>(gradient.cols, 0.01F)),
                          .working = trial.type == DType::F32 ? Tensor() : trial.random(1, gradient.cols),
                          .gradient_scale = 0.5F,
                          .learning_rate = 0.1F,
                          .weight_decay = 0.1F,
                          .correction1 = 0.5F,
                          .correction2 = 0.25F});
}

}  // namespace ferrule::check
