#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "nn/model.h"

namespace ferrule {

struct LayerCost {
  size_t bytes = 0;  // of memory
  double work = 0;   // for each token
};

struct StageRoom {
  int64_t bytes = 0;         // for layers, and below 0 where the rest alone is too much
  double speed = 1;          // work in a second
  std::vector<bool> barred;  // the layers that it cannot have; empty for none
};

// Gives each stage one layer or more, in order. Of the splits that lack the least memory, it is the one whose slowest
// stage is fastest, and then the most even. Empty if there is none.
std::optional<std::vector<LayerSpan>> split_layers(const std::vector<LayerCost>& layers,
                                                   const std::vector<StageRoom>& stages);

}  // namespace ferrule
