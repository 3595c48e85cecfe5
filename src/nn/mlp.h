#pragma once

#include "nn/layer.h"

// SwiGLU: down(silu(gate x) * up x).
namespace ferrule {

// As a layer's "mlp".
Maker<FeedForward> mlp(int64_t inner, bool bias = false);
// With modules whose names start with `prefix`.
std::unique_ptr<FeedForward> make_mlp(Model& model, const std::string& prefix, int64_t inner, bool bias = false);

}  // namespace ferrule
