#include "plan/layer_split.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <algorithm>

namespace ferrule {
namespace {

using Cost = std::pair<int64_t, double>;  // the missing bytes, and the slowest stage's time

Cost cost_of(const std::vector<LayerCost>& layers, const StageRoom& stage, LayerSpan span) {
  Cost cost{-stage.bytes, 0};
  for (size_t layer = span.first; layer < span.end; ++layer)
    cost = {cost.first + static_cast<int64_t>(layers[layer].bytes), cost.second + layers[layer].work / stage.speed};
  return {std::max<int64_t>(0, cost.first), cost.second};
}

Cost joined(Cost a, Cost b) { return {a.first + b.first, std::max(a.second, b.second)}; }

Cost best_of_all(const std::vector<LayerCost>& layers, std::span<const StageRoom> stages, size_t first) {
  if (stages.size() == 1) return cost_of(layers, stages[0], {first, layers.size()});
  Cost best{INT64_MAX, 0};
  for (size_t end = first + 1; end + stages.size() - 1 <= layers.size(); ++end)
    best =
        std::min(best, joined(cost_of(layers, stages[0], {first, end}), best_of_all(layers, stages.subspan(1), end)));
  return best;
}

std::vector<size_t> counts_of(const std::vector<LayerCost>& layers, const std::vector<StageRoom>& stages) {
  std::vector<size_t> counts;
  for (const auto& [first, end] : split_layers(layers, stages).value_or(std::vector<LayerSpan>()))
    counts.push_back(end - first);
  return counts;
}

TEST(LayerSplit, IsTheBestOfAllSplits) {
  EXPECT_TRUE(rc::check([] {
    std::vector<StageRoom> stages(*rc::gen::inRange<size_t>(1, 5));
    std::vector<LayerCost> layers(stages.size() + *rc::gen::inRange<size_t>(0, 8));
    for (StageRoom& stage : stages) stage = {*rc::gen::inRange(-5, 60), 1.0 * *rc::gen::element(1, 2, 16)};
    for (LayerCost& layer : layers) layer = {*rc::gen::inRange<size_t>(1, 20), 1.0 * *rc::gen::inRange(1, 9)};
    const std::vector<LayerSpan> spans = split_layers(layers, stages).value();
    Cost cost{0, 0};
    for (size_t index = 0; index < stages.size(); ++index) {
      RC_ASSERT(spans[index].first == (index == 0 ? 0 : spans[index - 1].end) && spans[index].end > spans[index].first);
      cost = joined(cost, cost_of(layers, stages[index], spans[index]));
    }
    RC_ASSERT(spans.back().end == layers.size());
    RC_ASSERT(cost == best_of_all(layers, stages, 0));
  }));
}

TEST(LayerSplit, FollowsSpeedAsFarAsMemoryAndFilesAllow) {
  using ::testing::ElementsAre;
  const std::vector<LayerCost> layers(12, {10, 1});
  EXPECT_THAT(counts_of(layers, {{999, 3}, {999, 1}}), ElementsAre(9, 3));
  EXPECT_THAT(counts_of(layers, {{49, 30}, {999, 1}, {999, 1}}), ElementsAre(4, 4, 4));
  std::vector<bool> barred(12);
  barred[2] = true;
  EXPECT_THAT(counts_of(layers, {{999, 1, barred}, {999, 1}}), ElementsAre(2, 10));
  EXPECT_THAT(counts_of(layers, {{999, 1, barred}, {999, 1, barred}}), ElementsAre());
}

}  // namespace
}  // namespace ferrule
