#pragma once

#include <optional>

#include "nn/decoder.h"
#include "ops/latent.h"

namespace ferrule {

struct LatentSettings {
  Rope rope;
  ops::LatentShape shape;
  int64_t query_rank = 0;  // 0 where queries come straight from the hidden state
  bool bias = false;
};

LatentSettings read_latent_settings(const Config& config);

// For attention that reads only some of the keys.
struct Sparsity {
  int64_t chosen_keys = 0;                   // 0 for all
  std::optional<ops::IndexerShape> indexer;  // without one, a layer takes the choice of the layer before
};

// Multi-head latent attention (MLA), whose heads all make their keys and values from one cached row.
Maker<TokenMixer> latent_attention(const LatentSettings& settings, const Sparsity& sparsity, const StoredForm& stored);

}  // namespace ferrule
