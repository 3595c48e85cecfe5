// config.json, and the model that is declared from it.

#include <algorithm>
#include <cmath>

#include "fuzz/target.h"
#include "models/registry.h"

namespace ferrule::fuzz {
namespace {

void read(const std::filesystem::path& folder) {
  const Config config = Config::read(folder / "config.json");
  config.ids("eos_token_id");
  const auto model = make_model(config);
  require(model->max_context() > 0 && model->vocab_size() > 0, "the context and the vocabulary are not empty");

  double elements = 0;
  for (const Parameter& parameter : model->parameters()) {
    require(parameter.rows() > 0 && parameter.cols() > 0, "no parameter is empty");
    elements += static_cast<double>(parameter.rows()) * static_cast<double>(parameter.cols());
    if (parameter.constant.empty()) continue;
    require(std::ranges::all_of(parameter.constant, [](float value) { return std::isfinite(value); }),
            "constants are finite");
    require(std::isfinite(read_rope(with_family_defaults(config), 2 * parameter.cols()).magnitude),
            "RoPE's magnitude is finite");
  }
  require(elements < 0x1p56, "a plan can count the bytes of weights, gradients and moments in 64 bits");
}

std::string seed(const char* model_type, const std::string& settings) {
  return std::string(R"(==> config.json
{
"vocab_size": 100,
"hidden_size": 32,
"intermediate_size": 48,
"num_hidden_layers": 2,
"num_attention_heads": 4,
"num_key_value_heads": 2,
"max_position_embeddings": 64,
"rms_norm_eps": 1e-6,)") +
         settings + "\n\"model_type\": \"" + model_type + "\"}\n";
}

}  // namespace

Target config_target() {
  const std::string latent = R"(
"moe_intermediate_size": 8,
"n_routed_experts": 8,
"n_group": 2,
"topk_group": 1,
"num_experts_per_tok": 2,
"n_shared_experts": 1,
"first_k_dense_replace": 1,
"kv_lora_rank": 16,
"qk_nope_head_dim": 8,
"qk_rope_head_dim": 4,
"v_head_dim": 8,)";
  const std::string indexed = latent + R"(
"q_lora_rank": 16,
"index_n_heads": 2,
"index_head_dim": 8,
"index_topk": 4,)";
  const std::string hybrid = R"(
"head_dim": 16,
"linear_conv_kernel_dim": 4,
"linear_key_head_dim": 8,
"linear_value_head_dim": 4,
"linear_num_key_heads": 2,
"linear_num_value_heads": 4,
"num_experts": 4,
"num_experts_per_tok": 2,
"moe_intermediate_size": 8,
"shared_expert_intermediate_size": 8,)";
  return {
      read,
      {seed("llama", R"(
"rope_theta": 500000.0,
"rope_scaling": {
"factor": 8.0,
"low_freq_factor": 1.0,
"high_freq_factor": 4.0,
"original_max_position_embeddings": 16,
"rope_type": "llama3"},
"attention_bias": true,
"mlp_bias": true,
"eos_token_id": [1, 2],)"),
       seed("granitemoe", R"(
"attention_multiplier": 0.25,
"embedding_multiplier": 12,
"logits_scaling": 6,
"residual_multiplier": 0.22,
"num_local_experts": 4,)"),
       seed("qwen3_next", hybrid + R"(
"full_attention_interval": 2,
"partial_rotary_factor": 0.5,
"mlp_only_layers": [0],)"),
       seed("qwen3_5_moe", "\n\"text_config\": {" + hybrid + R"(
"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [1, 1, 0]},
"layer_types": ["linear_attention", "full_attention"]},)"),
       seed("mistral", R"(
"rope_scaling": {"type": "linear", "factor": 2},
"sliding_window": 8,
"hidden_act": "silu",
"eos_token_id": 2,)"),
       seed("qwen2", R"(
"use_sliding_window": true,
"sliding_window": null,
"max_window_layers": 1,
"partial_rotary_factor": 1.0,
"tie_word_embeddings": true,)"),
       seed("qwen3", R"(
"head_dim": 16,
"use_sliding_window": true,
"layer_types": ["full_attention", "sliding_attention"],
"rope_parameters": {
"rope_theta": 10000,
"factor": 4.0,
"beta_fast": 32,
"beta_slow": 1,
"mscale": 1.0,
"mscale_all_dim": 0.5,
"truncate": false,
"rope_type": "yarn"},)"),
       seed("qwen3_moe", R"(
"num_experts": 4,
"num_experts_per_tok": 2,
"moe_intermediate_size": 8,
"decoder_sparse_step": 1,
"mlp_only_layers": [0],
"norm_topk_prob": true,)"),
       seed("minimax_m2", R"(
"num_local_experts": 4,
"num_experts_per_tok": 2,
"head_dim": 8,
"rotary_dim": 4,
"partial_rotary_factor": 0.5,
"attn_type_list": [1, 1],)"),
       seed("deepseek_v3", latent + R"(
"q_lora_rank": null,
"routed_scaling_factor": 2.5,
"rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1.0, "mscale_all_dim": 1.0},)"),
       seed("deepseek_v32", indexed + R"(
"mlp_layer_types": ["dense", "sparse"],)"),
       seed("chronos", R"(
"rope_dim": 6,
"rope_layout": "legacy_sliced",
"kv_latent_dim": 8,
"num_shared_experts": 2,
"layer_aware_lookahead": true,
"prelude_layers": 1,
"coda_layers": 0,
"recurrent_depth": 3,
"recurrent_order": "block",
"recurrent_attention_mode": "per_iteration",
"recurrent_dt_param": "sigmoid",
"recurrent_dt_init": 0.25,
"adaptive_halting": true,
"min_recurrent_depth": 2,)"),
       seed("glm_moe_dsa", indexed + R"(
"index_topk_freq": 2,
"index_skip_topk_offset": 1,
"index_topk_pattern": "FS",
"indexer_types": ["full", "shared"],)")},
      words_in(R"("attention_factor" "quantization" "quantization_config" "auto_map" "default" "dynamic" "swish")")};
}

}  // namespace ferrule::fuzz
