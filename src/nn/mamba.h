#pragma once

#include "nn/decoder.h"
#include "ops/mamba.h"

// Mamba-2, as a layer's "mixer".
namespace ferrule {

struct MambaSettings {
  ops::MambaShape shape;
  double eps = 0;
  bool conv_bias = false;
  bool projection_bias = false;
};

Maker<TokenMixer> mamba(const MambaSettings& settings);

}  // namespace ferrule
