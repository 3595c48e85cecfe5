#include "generate/sampler.h"

#include <gmock/gmock.h>

#include <cmath>

namespace ferrule {
namespace {

constexpr Sampling kPlain = {.temperature = 1, .top_k = 0, .top_p = 1};

// Of draws from the probabilities 0.1, 0.4, 0.2 and 0.3.
void expect_shares(Sampling settings, const std::vector<double>& expected) {
  constexpr int kDraws = 20000;
  const std::vector<float> logits = {std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  Sampler sampler(settings, {});
  std::vector<double> shares(logits.size());
  for (int i = 0; i < kDraws; ++i) shares.at(sampler.draw(logits)) += 1.0 / kDraws;
  // Four standard deviations.
  EXPECT_THAT(shares, ::testing::Pointwise(::testing::DoubleNear(4 * 0.5 / std::sqrt(kDraws)), expected));
}

TEST(Sampler, DrawsWithTheRightProbabilities) {
  expect_shares(kPlain, {0.1, 0.4, 0.2, 0.3});
  expect_shares({.temperature = 0.5, .top_k = 0, .top_p = 1}, {1 / 30.0, 16 / 30.0, 4 / 30.0, 9 / 30.0});
  expect_shares({.temperature = 1, .top_k = 2, .top_p = 1}, {0, 4 / 7.0, 0, 3 / 7.0});
  expect_shares({.temperature = 1, .top_k = 0, .top_p = 0.75}, {0, 4 / 9.0, 2 / 9.0, 3 / 9.0});
  expect_shares({.temperature = 1, .top_k = 99, .top_p = 1, .min_p = 0.6}, {0, 4 / 7.0, 0, 3 / 7.0});
}

TEST(Sampler, ExtremeSettingsLeaveTheBestToken) {
  expect_shares({.temperature = 0}, {0, 1, 0, 0});
  expect_shares({.temperature = 1e-300}, {0, 1, 0, 0});
  expect_shares({.top_p = 0}, {0, 1, 0, 0});
  expect_shares({.min_p = 1}, {0, 1, 0, 0});
}

std::vector<int32_t> greedy_draws(Sampling settings) {
  settings.temperature = 0;
  Sampler sampler(settings, std::vector<int32_t>{0});
  std::vector<int32_t> tokens(4);
  for (int32_t& token : tokens) token = sampler.draw(std::vector<float>{3, 2.4F, 1});
  return tokens;
}

TEST(Sampler, OnlyTheRepetitionPenaltyCountsThePrompt) {
  EXPECT_THAT(greedy_draws({.repetition_penalty = 2}), ::testing::ElementsAre(1, 0, 0, 0));
  EXPECT_THAT(greedy_draws({.presence_penalty = 1}), ::testing::ElementsAre(0, 1, 0, 0));
  EXPECT_THAT(greedy_draws({.frequency_penalty = 1}), ::testing::ElementsAre(0, 1, 0, 1));
}

}  // namespace
}  // namespace ferrule
