// GLM-4.5 to 4.7 have DeepSeek-V3's experts, with GQA and partial RoPE. GLM-4.7-Flash has its latent attention too.

#include <array>
#include <nlohmann/json.hpp>

#include "models/deepseek.h"
#include "nn/mlp.h"

namespace ferrule {
namespace {

GroupedSettings read_attention(const Config& config) {
  GroupedSettings attention = read_grouped_attention(config, 0, Rotation::MayBePartial);
  attention.output_bias = false;
  if (config.flag("use_qk_norm", false)) attention.qk_norm = GroupedSettings::QkNorm::PerHead;
  return attention;
}

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  const NormSettings norm = read_norm(config);
  const GroupedSettings attention = read_attention(config);
  const MixtureSettings experts = read_deepseek_experts(config);
  const std::vector<bool> sparse = read_sparse_layers(config);
  const auto layer = [&](size_t index) {
    return pre_norm_layer({norm}, grouped_attention(attention),
                          sparse[index] ? mixture(experts) : mlp({config.size("intermediate_size")}));
  };
  return make_decoder(config, stored, {.layer = layer, .head = {norm}});
}

void complete(const Config& config, Json& completed) { complete_rotated_share(config, 0.5, completed); }

void spell_out(const Config& config, Json& written) {
  const GroupedSettings attention = read_attention(config);
  if (attention.rope.type != "default")
    config.refuse(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters",
                  "which mlx-lm would ignore; use --format hf");
  spell_out_attention_for_mlx(config, attention, written);
  written["rope_scaling"] = nullptr;
  if (config.count("n_shared_experts", 0) == 0) written["n_shared_experts"] = nullptr;
}

constexpr std::array kFamilies = {
    Family{.model_type = "glm4_moe",
           .make = make,
           .defaults = R"({"num_key_value_heads": 8, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
               "n_group": 1, "topk_group": 1, "n_shared_experts": 1, "first_k_dense_replace": 1,
               "num_experts_per_tok": 8, "norm_topk_prob": true, "routed_scaling_factor": 1, "use_qk_norm": false,
               "attention_bias": false})",
           .complete = complete,
           .spell_out_for_mlx = spell_out},
    Family{.model_type = "glm4_moe_lite",
           .make = make_deepseek_v3,
           .defaults = R"({"max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768, "n_group": 1,
               "topk_group": 1, "n_shared_experts": 1, "first_k_dense_replace": 1, "num_experts_per_tok": 4,
               "norm_topk_prob": true, "routed_scaling_factor": 1.8})",
           .spell_out_for_mlx = spell_out_deepseek}};

}  // namespace

std::span<const Family> glm4_families() { return kFamilies; }

}  // namespace ferrule
