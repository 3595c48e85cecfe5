// Qwen3-Next, and Qwen3.5, which was also released as 3.6 and 3.8. Most layers are Gated DeltaNets, and the others have
// gated attention. All norms but the DeltaNet's own are zero-centred.

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "models/family.h"
#include "nn/delta_net.h"
#include "nn/mixture.h"
#include "nn/mlp.h"

namespace ferrule {
namespace {

constexpr float kZeroCentred = 1;

bool is_next(const Config& config) { return config.text("model_type") == "qwen3_next"; }
bool is_dense(const Config& config) { return config.text("model_type") == "qwen3_5_text"; }

std::vector<bool> read_attention_layers(const Config& config) {
  if (!config.has("layer_types")) return every_nth_layer(config, config.size("full_attention_interval", 4));
  std::vector<bool> layers =
      layers_of_type(config, "layer_types", config.texts("layer_types"), "full_attention", "linear_attention");
  layers.resize(read_layer_count(config));
  return layers;
}

// For text, the three axes of M-RoPE have the same position, which makes it the plain RoPE.
GroupedSettings read_attention(const Config& config) {
  config.require("attn_output_gate", "true");
  GroupedSettings attention = read_grouped_attention(config, 256, Rotation::MayBePartial);
  attention.qk_norm = GroupedSettings::QkNorm::PerHead;
  attention.norm = read_norm(config, kZeroCentred);
  attention.gated = true;
  return attention;
}

MixtureSettings read_experts(const Config& config) {
  MixtureSettings experts = read_mixture(config, "num_experts", "moe_intermediate_size");
  experts.rule.normalize = !is_next(config) || config.flag("norm_topk_prob", true);
  experts.shared_inner = config.size("shared_expert_intermediate_size");
  experts.names.shared = "shared_expert";
  experts.names.shared_gate = "shared_expert_gate";
  if (!is_next(config))
    experts.names.experts = {.fused_gate_up = "experts.gate_up_proj", .fused_down = "experts.down_proj"};
  return experts;
}

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  const NormSettings norm = read_norm(config, kZeroCentred);
  const GroupedSettings attention = read_attention(config);
  DeltaNetSettings recurrent = read_delta_net(config);
  recurrent.grouped_projections = is_next(config);
  const std::vector<bool> attends = read_attention_layers(config);
  const std::vector<bool> sparse =
      is_next(config) ? read_sparse_step(config) : std::vector<bool>(attends.size(), !is_dense(config));
  const auto layer = [&](size_t index) {
    return pre_norm_layer({norm}, attends[index] ? grouped_attention(attention) : delta_net(recurrent),
                          sparse[index] ? mixture(read_experts(config)) : mlp({config.size("intermediate_size")}));
  };
  return make_decoder(config, stored, {.layer = layer, .head = {norm}});
}

void complete(const Config& config, Json& completed) { complete_rotated_share(config, 0.25, completed); }

// mlx-lm ignores layer_types, and reads Qwen3.5's RoPE from rope_parameters alone.
void spell_out(const Config& config, Json& written) {
  const GroupedSettings attention = read_attention(config);
  spell_out_attention_for_mlx(config, attention, written);
  const std::vector<bool> attends = read_attention_layers(config);
  const auto interval = static_cast<size_t>(std::ranges::find(attends, true) - attends.begin()) + 1;
  if (attends != every_nth_layer(config, interval) || interval == 1 || interval > attends.size())
    config.refuse(config.has("layer_types") ? "layer_types" : "num_hidden_layers",
                  "but mlx-lm needs both kinds of layer, in equal intervals; use --format hf");
  written["full_attention_interval"] = interval;
  if (is_next(config)) return;
  Json rope = written.value("rope_scaling", Json{{"rope_type", "default"}});
  for (const char* key : {"mrope_section", "mrope_interleaved"}) {
    if (attention.rope.scaling.has(key)) rope[key] = attention.rope.scaling.json()[key];
  }
  rope["rope_theta"] = attention.rope.theta;
  rope["partial_rotary_factor"] = config.number("partial_rotary_factor");
  written.erase("rope_scaling");
  written["rope_parameters"] = rope;
  if (!is_dense(config)) written["norm_topk_prob"] = true;
}

constexpr std::string_view kDefaults = R"({"max_position_embeddings": 32768, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32})";

constexpr std::array kFamilies = {
    Family{.model_type = "qwen3_5_text",
           .make = make,
           .defaults = R"({"num_key_value_heads": 4})",
           .shared_defaults = kDefaults,
           .complete = complete,
           .multimodal_type = "qwen3_5",
           .text_class = "Qwen3_5ForCausalLM",
           .spell_out_for_mlx = spell_out,
           .mlx_folds_norm_offsets = true},
    Family{.model_type = "qwen3_5_moe_text",
           .make = make,
           .defaults = R"({"num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
               "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512})",
           .shared_defaults = kDefaults,
           .complete = complete,
           .multimodal_type = "qwen3_5_moe",
           .text_class = "Qwen3_5MoeForCausalLM",
           .spell_out_for_mlx = spell_out,
           .mlx_folds_norm_offsets = true},
    Family{.model_type = "qwen3_next",
           .make = make,
           .defaults = R"({"num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10,
               "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "intermediate_size": 5632,
               "decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": true})",
           .shared_defaults = kDefaults,
           .complete = complete,
           .spell_out_for_mlx = spell_out,
           .mlx_folds_norm_offsets = true}};

}  // namespace

std::span<const Family> qwen3_5_families() { return kFamilies; }

}  // namespace ferrule
