#pragma once

#include "nn/layer.h"

// down(activation(gate x, up x)), which is SwiGLU unless said otherwise.
namespace ferrule {

struct MlpNames {
  std::string block = "mlp";
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string down = "down_proj";
};

struct MlpSettings {
  int64_t inner = 0;
  bool bias = false;
  kernel::Activation activation;
  MlpNames names;
};

Maker<FeedForward> mlp(const MlpSettings& settings);
// With modules whose names start with `prefix`, in place of the layer's and the block's.
std::unique_ptr<FeedForward> make_mlp(Model& model, const std::string& prefix, const MlpSettings& settings);

}  // namespace ferrule
