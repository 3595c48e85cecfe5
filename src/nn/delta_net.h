#pragma once

#include "nn/decoder.h"
#include "ops/delta_net.h"

// Gated DeltaNet, as a layer's "linear_attn".
namespace ferrule {

struct DeltaNetSettings {
  ops::DeltaNetShape shape;
  double eps = 0;
  // Two projections, in_proj_qkvz and in_proj_ba, each with its outputs grouped by key head. Else there are four.
  bool grouped_projections = false;
};

// From the keys that start with "linear_".
DeltaNetSettings read_delta_net(const Config& config);

Maker<TokenMixer> delta_net(const DeltaNetSettings& settings);

}  // namespace ferrule
