#pragma once

#include <vector>

#include "nn/decoder.h"

namespace ferrule {

// What tells the families with grouped attention apart.
struct GroupedTraits {
  // Norms that span the whole projection come with a RoPE that may rotate only part of a head.
  enum class QkNorm : uint8_t { None, PerHead, Whole };

  int64_t head_dim = 0;  // 0 for hidden_size / heads, where the config has none
  bool qkv_bias = false;
  bool output_bias = false;
  QkNorm qk_norm = QkNorm::None;
  int64_t window = 0;
  std::vector<bool> windowed_layers;  // empty for all
};

// 0 for none.
int64_t read_sliding_window(const Config& config);
DecoderSettings read_grouped_settings(const Config& config, const GroupedTraits& traits);

// Attention with RoPE, in which groups of query heads share their keys and values.
std::unique_ptr<TokenMixer> make_grouped_attention(Model& model, size_t layer, const DecoderSettings& settings,
                                                   const GroupedTraits& traits);

}  // namespace ferrule
