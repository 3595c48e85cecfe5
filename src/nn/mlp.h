#pragma once

#include "nn/decoder.h"

namespace ferrule {

// down(silu(gate x) * up x), with modules whose names start with `prefix`.
std::unique_ptr<FeedForward> make_mlp(Model& model, const std::string& prefix, int64_t inner, bool bias = false);

}  // namespace ferrule
