#pragma once

#include "nn/decoder.h"

// Grouped-query attention (GQA).
namespace ferrule {

// Within a layer, and within its block.
struct AttentionNames {
  std::string block = "self_attn";
  std::string output = "o_proj";
  std::string q_norm = "q_norm";
  std::string k_norm = "k_norm";
};

// Several layers may use the keys and values of the first, which then have to be normed.
struct SharedKeys {
  enum class Role : uint8_t { None, Provides, Uses };

  Role role = Role::None;
  std::string name;  // of all that share them
};

struct GroupedSettings {
  // Whole is one norm over all heads of the projection.
  enum class QkNorm : uint8_t { None, PerHead, Whole };

  ops::AttentionShape shape;
  Rope rope;  // it has no frequencies where there is no RoPE
  bool qkv_bias = false;
  bool output_bias = false;
  QkNorm qk_norm = QkNorm::None;
  NormSettings norm;
  bool gated = false;  // q_proj also gives a gate for each head's output
  bool sinks = false;
  bool norms_values = false;  // see ops::AttentionLayer
  bool values_are_keys = false;
  SharedKeys shared;
  AttentionNames names;

  GroupedSettings with_window(int64_t window) const;
};

enum class Rotation : uint8_t { WholeHeads, MayBePartial, None };

// The heads and RoPE, and the biases of attention_bias. A `default_head_dim` of 0 stands for hidden_size / heads.
GroupedSettings read_grouped_attention(const Config& config, int64_t default_head_dim = 0,
                                       Rotation rotation = Rotation::WholeHeads);
// 0 for none.
int64_t read_sliding_window(const Config& config);

Maker<TokenMixer> grouped_attention(const GroupedSettings& settings);

}  // namespace ferrule
