#pragma once

#include <optional>

#include "nn/mixture.h"

// Gemma's layer, which has a norm before and after each branch.
namespace ferrule {

struct SandwichSettings {
  NormSettings norm;
  // Experts that run beside the MLP, each side between norms of its own.
  std::optional<MixtureSettings> experts;
  // If not 0, a third branch gates this layer's share of per_layer_inputs() by the residual stream.
  int64_t input_width = 0;
  kernel::Activation input_activation;
  bool scaled = false;  // the output is multiplied by the checkpoint's layer_scalar
};

// x += norm(mixer(norm(x))), and then x += norm(feed_forward(norm(x))).
Maker<Layer> sandwich_layer(const SandwichSettings& settings, Maker<TokenMixer> mixer, Maker<FeedForward> feed_forward);

// Per-layer embeddings: `width` values for each layer, from a second table of `rows` and a projection of the embedding.
Maker<LayerInputs> per_layer_inputs(int64_t rows, int64_t width, const NormSettings& norm);

}  // namespace ferrule
