#pragma once

#include <array>

#include "nn/mixture.h"
#include "nn/rope.h"

namespace ferrule::chronos {

enum class LaterPasses : uint8_t { ShareKeys, MakeKeys, SkipAttention };

struct LoopSettings {
  int64_t depth = 1;
  size_t first = 0;  // the looped layers, or those that would be
  size_t end = 0;
  bool together = false;  // ABAB, not AABB
  LaterPasses later_passes = LaterPasses::ShareKeys;

  bool step_by_sigmoid = false;
  float first_step = 0;  // as it is stored
  float least_step = 0;
  float most_step = 0;

  bool halts = false;
  double halts_from = 0;  // in training, this share of it on
  int64_t least_depth = 1;
  float threshold = 1;
};

struct ExpertSettings {
  MixtureSettings routed;
  int64_t shared_experts = 0;  // each as wide as the others; their mean is added
  double miss_share = 0;       // in training, of the experts that this mean stands in for
  bool keeps_choices = false;  // later passes go to the experts of the first
};

struct Settings {
  ops::AttentionShape attention;  // its window is that of the odd layers, and 0 unless the even ones are latent
  float eps = 0;
  Rope rope;
  int64_t latent = 0;
  // For the two halves of a latent head's rotated part. They differ in old models, whose RoPE is no true rotation.
  std::array<std::vector<float>, 2> latent_frequencies;
  ExpertSettings mixture;
  LoopSettings loop;
};

Settings read_settings(const Config& config);

}  // namespace ferrule::chronos
