// MiniMax-M2: experts in every layer, QK-norm over whole projections, and partial RoPE.

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "models/family.h"
#include "nn/mixture.h"

namespace ferrule {
namespace {

GroupedSettings read_attention(const Config& config) {
  config.require("use_qk_norm", "true");
  config.require("qk_norm_type", R"("per_layer")");
  config.require("sliding_window", "null");
  if (!std::ranges::all_of(config.ids("attn_type_list"), [](int32_t type) { return type == 1; }))
    config.refuse("attn_type_list", "but only 1, which is full attention, is supported");
  GroupedSettings attention = read_grouped_attention(config, 128, Rotation::MayBePartial);
  attention.qkv_bias = attention.output_bias = false;
  attention.qk_norm = GroupedSettings::QkNorm::Whole;
  return attention;
}

MixtureSettings read_experts(const Config& config) {
  config.require("use_routing_bias", "true");
  config.require("scoring_func", R"("sigmoid")");
  config.require("shared_intermediate_size", "0");
  MixtureSettings experts = read_mixture(config, "num_local_experts", "intermediate_size");
  experts.rule.sigmoid = experts.rule.normalize = true;
  experts.names.stored_block = "block_sparse_moe";
  experts.names.choice_bias = "e_score_correction_bias";
  experts.names.experts.matrices = {"w1", "w3", "w2"};
  return experts;
}

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  const NormSettings norm = read_norm(config);
  const GroupedSettings attention = read_attention(config);
  const MixtureSettings experts = read_experts(config);
  const auto layer = [&](size_t) { return pre_norm_layer({norm}, grouped_attention(attention), mixture(experts)); };
  return make_decoder(config, stored, {.layer = layer, .head = {norm}});
}

void spell_out(const Config& config, Json& written) {
  const GroupedSettings attention = read_attention(config);
  spell_out_attention_for_mlx(config, attention, written);
  written["rotary_dim"] = 2 * attention.rope.frequencies.size();
}

constexpr std::array kFamilies = {
    Family{.model_type = "minimax_m2",
           .make = make,
           .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 196608, "rope_theta": 5000000,
        "num_experts_per_tok": 8, "shared_intermediate_size": 0})",
           .spell_out_for_mlx = spell_out}};

}  // namespace

std::span<const Family> minimax_families() { return kFamilies; }

}  // namespace ferrule
