#include "plan/layer_split.h"

#include <algorithm>
#include <tuple>

namespace ferrule {

std::optional<std::vector<LayerSpan>> split_layers(const std::vector<LayerCost>& layers,
                                                   const std::vector<StageRoom>& stages) {
  struct Best {
    std::tuple<int64_t, double, double> cost;  // missing bytes, the longest time, the sum of squared times
    size_t first = 0;                          // of the last stage's layers
  };
  // best[s][n] puts the first n layers on the first s stages.
  std::vector<std::vector<std::optional<Best>>> best(stages.size() + 1,
                                                     std::vector<std::optional<Best>>(layers.size() + 1));
  best[0][0].emplace();
  for (size_t index = 0; index < stages.size(); ++index) {
    const StageRoom& stage = stages[index];
    for (size_t first = 0; first < layers.size(); ++first) {
      if (!best[index][first]) continue;
      const auto [missing, longest, squares] = best[index][first]->cost;
      int64_t bytes = 0;
      double time = 0;
      for (size_t layer = first; layer < layers.size() && (stage.barred.empty() || !stage.barred[layer]); ++layer) {
        bytes += static_cast<int64_t>(layers[layer].bytes);
        time += layers[layer].work / stage.speed;
        const Best split{
            {missing + std::max<int64_t>(0, bytes - stage.bytes), std::max(longest, time), squares + time * time},
            first};
        if (auto& known = best[index + 1][layer + 1]; !known || split.cost < known->cost) known = split;
      }
    }
  }
  if (!best.back().back()) return std::nullopt;
  std::vector<LayerSpan> spans(stages.size());
  for (size_t index = stages.size(), end = layers.size(); index > 0; end = spans[--index].first)
    spans[index - 1] = {best[index][end]->first, end};
  return spans;
}

}  // namespace ferrule
