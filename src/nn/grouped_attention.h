#pragma once

#include "nn/decoder.h"

// Grouped-query attention (GQA) with RoPE.
namespace ferrule {

struct GroupedSettings {
  // Whole is one norm over all heads of the projection.
  enum class QkNorm : uint8_t { None, PerHead, Whole };

  ops::AttentionShape shape;
  Rope rope;
  bool qkv_bias = false;
  bool output_bias = false;
  QkNorm qk_norm = QkNorm::None;
  NormSettings norm;
  bool gated = false;  // q_proj also gives a gate for each head's output

  GroupedSettings with_window(int64_t window) const;
};

enum class Rotation : uint8_t { WholeHeads, MayBePartial };

// The heads and RoPE, and the biases of attention_bias. A `default_head_dim` of 0 stands for hidden_size / heads.
GroupedSettings read_grouped_attention(const Config& config, int64_t default_head_dim = 0,
                                       Rotation rotation = Rotation::WholeHeads);
// 0 for none.
int64_t read_sliding_window(const Config& config);

Maker<TokenMixer> grouped_attention(const GroupedSettings& settings);

}  // namespace ferrule
