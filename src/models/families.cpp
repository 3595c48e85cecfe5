// The one place where an architecture is registered. Defaults are those of each family's own config class.
#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string_view>

#include "core/error.h"
#include "models/chronos/model.h"
#include "models/expert_families.h"
#include "nn/grouped_attention.h"
#include "nn/mlp.h"

namespace ferrule {
namespace {

std::unique_ptr<Model> make_dense_decoder(const Config& config, const GroupedTraits& traits, bool mlp_bias = false) {
  const DecoderSettings settings = read_grouped_settings(config, traits);
  return make_decoder(config, settings, [&](Model& model, size_t layer) {
    return LayerParts{make_grouped_attention(model, layer, settings, traits),
                      make_mlp(model, layer_prefix(layer) + "mlp.", config.size("intermediate_size"), mlp_bias)};
  });
}

void read_qwen_windows(const Config& config, GroupedTraits& traits) {
  if (!config.flag("use_sliding_window", false)) return;
  traits.window = read_sliding_window(config);
  const size_t layers = read_layer_count(config);
  const std::vector<std::string> types = config.texts("layer_types");
  if (types.empty()) {
    traits.windowed_layers.assign(std::min(layers, static_cast<size_t>(config.count("max_window_layers", 28))), false);
    traits.windowed_layers.resize(layers, true);
    return;
  }
  if (types.size() != layers) config.refuse("layer_types", "but must have num_hidden_layers entries");
  for (const std::string& type : types) {
    if (type != "sliding_attention" && type != "full_attention") {
      config.refuse("layer_types", "but only full_attention and sliding_attention are supported");
    }
    traits.windowed_layers.push_back(type == "sliding_attention");
  }
}

std::unique_ptr<Model> make_llama(const Config& config, const TensorTest& /*is_stored*/) {
  const bool bias = config.flag("attention_bias", false);
  return make_dense_decoder(config, {.qkv_bias = bias, .output_bias = bias}, config.flag("mlp_bias", false));
}

std::unique_ptr<Model> make_mistral(const Config& config, const TensorTest& /*is_stored*/) {
  if (config.has("layer_types")) config.refuse("layer_types", "but mistral with layer types is not supported");
  return make_dense_decoder(config, {.window = read_sliding_window(config)});
}

std::unique_ptr<Model> make_qwen2(const Config& config, const TensorTest& /*is_stored*/) {
  GroupedTraits traits{.qkv_bias = true};
  read_qwen_windows(config, traits);
  return make_dense_decoder(config, traits);
}

std::unique_ptr<Model> make_qwen3(const Config& config, const TensorTest& /*is_stored*/) {
  const bool bias = config.flag("attention_bias", false);
  GroupedTraits traits{
      .head_dim = 128, .qkv_bias = bias, .output_bias = bias, .qk_norm = GroupedTraits::QkNorm::PerHead};
  read_qwen_windows(config, traits);
  return make_dense_decoder(config, traits);
}

// Plans add up the bytes of weights, gradients and moments in 64 bits.
std::unique_ptr<Model> within_bounds(std::unique_ptr<Model> model, const Config& config) {
  constexpr double kMaxWeights = 1e15;
  double weights = 0;
  for (const Parameter& parameter : model->parameters()) {
    weights += static_cast<double>(parameter.rows()) * static_cast<double>(parameter.cols());
  }
  if (weights > kMaxWeights) {
    throw InputError("{}: its sizes make {:.3g} weights, but at most {:g} are supported", config.origin(), weights,
                     kMaxWeights);
  }
  return model;
}

struct Family {
  std::string_view model_type;
  std::unique_ptr<Model> (*make)(const Config&, const TensorTest&);
  std::string_view defaults = "{}";
  // The class in its makers' own code, which their checkpoints still name, and which transformers has taken over.
  std::string_view published_class;
};

constexpr std::array kFamilies = {
    Family{"llama", make_llama},
    Family{"mistral", make_mistral, R"({"max_position_embeddings": 131072})"},
    Family{"qwen2", make_qwen2, R"({"max_position_embeddings": 32768})"},
    Family{"qwen3", make_qwen3, R"({"max_position_embeddings": 32768})"},
    Family{"qwen3_moe", make_qwen3_moe,
           R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "decoder_sparse_step": 1,
               "mlp_only_layers": [], "num_experts_per_tok": 8, "norm_topk_prob": false})"},
    Family{"minimax_m2", make_minimax_m2,
           R"({"num_key_value_heads": 8, "max_position_embeddings": 196608, "rope_theta": 5000000,
               "num_experts_per_tok": 8, "shared_intermediate_size": 0})",
           "modeling_minimax_m2.MiniMaxM2ForCausalLM"},
    Family{"deepseek_v3", make_deepseek_v3,
           R"({"max_position_embeddings": 4096, "q_lora_rank": 1536, "n_group": 8, "topk_group": 4,
               "n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8, "norm_topk_prob": true,
               "routed_scaling_factor": 2.5})",
           "modeling_deepseek.DeepseekV3ForCausalLM"},
    Family{"deepseek_v32", make_deepseek_v32,
           R"({"max_position_embeddings": 163840, "q_lora_rank": 1536, "n_group": 8, "topk_group": 4,
               "n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8, "norm_topk_prob": true,
               "routed_scaling_factor": 2.5, "index_topk": 2048})"},
    Family{"glm_moe_dsa", make_glm_moe_dsa,
           R"({"max_position_embeddings": 202752, "q_lora_rank": 2048, "n_group": 1, "topk_group": 1,
               "n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8, "norm_topk_prob": true,
               "routed_scaling_factor": 2.5, "index_topk": 2048, "rms_norm_eps": 1e-5, "attention_bias": false,
               "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1})"},
    Family{"chronos", make_chronos,
           R"({"hidden_size": 768, "num_hidden_layers": 8, "vocab_size": 6400, "num_attention_heads": 8,
               "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 1000000,
               "tie_word_embeddings": true, "num_experts": 4, "num_experts_per_tok": 1, "lookahead_steps": 2,
               "fallback_mask_prob": 0.08, "lambda_balance": 5e-4, "lambda_temporal": 3e-3,
               "lambda_router_locality": 0.02, "lambda_lookahead": 0.1, "lambda_lookahead_topk": 0.15,
               "lambda_lookahead_union": 0.05, "ponder_loss_coef": 0.01, "recurrent_distill_coef": 0.05,
               "recurrent_stability_coef": 1e-3})"},
};

const Family* find_family(const Config& config) {
  const auto family = std::ranges::find(kFamilies, config.text("model_type", ""), &Family::model_type);
  return family != kFamilies.end() ? &*family : nullptr;
}

void refuse_remote_code(const Config& config, const Family* family) {
  const Config classes = config.section("auto_map");
  if (!classes.has("AutoModelForCausalLM") && !classes.has("AutoModel")) return;
  if (family != nullptr && !family->published_class.empty() &&
      classes.text("AutoModelForCausalLM", "") == family->published_class) {
    return;
  }
  config.refuse("auto_map",
                "so the model is defined by remote code, which Ferrule never runs. If that code computes what "
                "transformers' own class does, remove the key; else use a release of the model without it");
}

}  // namespace

Config with_family_defaults(const Config& config) {
  const Family* family = find_family(config);
  const Json defaults = parse_json(family != nullptr ? family->defaults : "{}", "a family's defaults");
  if (defaults.empty()) return config;
  Json completed = config.json();
  for (const auto& [key, value] : defaults.items()) completed.emplace(key, Json(value));
  return {completed, config.origin()};
}

std::unique_ptr<Model> make_model(const Config& config, const TensorTest& is_stored) {
  const Family* family = find_family(config);
  refuse_remote_code(config, family);
  if (family != nullptr) return within_bounds(family->make(with_family_defaults(config), is_stored), config);
  std::string known;
  for (const Family& other : kFamilies) known.append(known.empty() ? "" : ", ").append(other.model_type);
  config.refuse("model_type", "but the supported architectures are " + known);
}

}  // namespace ferrule
