// Qwen2 is a Llama with biases on q, k and v. Qwen3 has QK-norm in their place, and may have experts.

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "models/family.h"
#include "nn/mixture.h"
#include "nn/mlp.h"

namespace ferrule {
namespace {

bool is_qwen2(const Config& config) { return config.text("model_type") == "qwen2"; }
bool has_experts(const Config& config) { return config.text("model_type") == "qwen3_moe"; }

std::vector<bool> read_windowed_layers(const Config& config) {
  const size_t layers = read_layer_count(config);
  const bool any = config.flag("use_sliding_window", false);
  std::vector<bool> windowed(layers, any);
  if (!any || has_experts(config)) return windowed;
  const std::vector<std::string> types = config.texts("layer_types");
  if (types.empty()) {
    std::fill_n(windowed.begin(), std::min(layers, static_cast<size_t>(config.count("max_window_layers", 28))), false);
    return windowed;
  }
  if (types.size() != layers) config.refuse("layer_types", "but must have num_hidden_layers entries");
  return layers_of_type(config, "layer_types", types, "sliding_attention", "full_attention");
}

// With the window of those layers that have one.
GroupedSettings read_attention(const Config& config) {
  GroupedSettings attention = read_grouped_attention(config, config.text("model_type") == "qwen3" ? 128 : 0);
  if (is_qwen2(config)) {
    attention.qkv_bias = true;
    attention.output_bias = false;
  } else {
    attention.qk_norm = GroupedSettings::QkNorm::PerHead;
  }
  const bool any_window = std::ranges::count(read_windowed_layers(config), true) > 0;
  return attention.with_window(any_window ? read_sliding_window(config) : 0);
}

const char* experts_key(const Config& config) {
  return config.has("num_local_experts") ? "num_local_experts" : "num_experts";
}

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  const NormSettings norm = read_norm(config);
  const GroupedSettings attention = read_attention(config);
  const std::vector<bool> windowed = read_windowed_layers(config);
  MixtureSettings experts;
  std::vector<bool> sparse(windowed.size());
  if (has_experts(config)) {
    experts = read_mixture(config, experts_key(config), "moe_intermediate_size");
    experts.rule.normalize = config.flag("norm_topk_prob", false);
    sparse = read_sparse_step(config);
  }
  const auto layer = [&](size_t index) {
    return pre_norm_layer({norm}, grouped_attention(windowed[index] ? attention : attention.with_window(0)),
                          sparse[index] ? mixture(experts) : mlp({config.size("intermediate_size")}));
  };
  return make_decoder(config, stored, {.layer = layer, .head = {norm}});
}

// mlx-lm and llama.cpp lack the same options.
GroupedSettings exportable_attention(const Config& config, const char* program) {
  GroupedSettings attention = read_attention(config);
  const std::string reason = format_text("which {} lacks for {}; use --format hf", program, config.text("model_type"));
  if (attention.output_bias) config.refuse("attention_bias", reason);
  if (is_qwen2(config) && attention.shape.head_dim * attention.shape.heads != config.size("hidden_size"))
    config.refuse("head_dim", reason);
  return attention;
}

void spell_out(const Config& config, Json& written) {
  spell_out_attention_for_mlx(config, exportable_attention(config, "mlx-lm"), written);
  if (has_experts(config)) written["num_experts"] = config.size(experts_key(config));
}

GgufForm gguf_form(const Config& config) {
  return {is_qwen2(config) ? "qwen2" : "qwen3", exportable_attention(config, "llama.cpp")};
}

constexpr std::string_view kDenseDefaults = R"({"max_position_embeddings": 32768})";

constexpr std::array kFamilies = {
    Family{.model_type = "qwen2",
           .make = make,
           .defaults = kDenseDefaults,
           .spell_out_for_mlx = spell_out,
           .gguf_form = gguf_form},
    Family{.model_type = "qwen3",
           .make = make,
           .defaults = kDenseDefaults,
           .spell_out_for_mlx = spell_out,
           .gguf_form = gguf_form},
    Family{.model_type = "qwen3_moe",
           .make = make,
           .defaults = R"({"num_key_value_heads": 4, "max_position_embeddings": 32768, "decoder_sparse_step": 1,
               "mlp_only_layers": [], "num_experts_per_tok": 8, "norm_topk_prob": false})",
           .spell_out_for_mlx = spell_out}};

}  // namespace

std::span<const Family> qwen_families() { return kFamilies; }

}  // namespace ferrule
