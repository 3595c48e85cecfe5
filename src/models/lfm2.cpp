// Liquid's LFM2 and LFM2.5, dense or with experts. Most layers mix tokens with a gated short convolution, and the
// others with Qwen3's attention.

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "models/family.h"
#include "nn/mixture.h"
#include "nn/mlp.h"
#include "nn/short_conv.h"

namespace ferrule {
namespace {

constexpr std::string_view kMlxLacksIt = "which mlx-lm would ignore; use --format hf";

bool has_experts(const Config& config) { return config.text("model_type") == "lfm2_moe"; }

// The first releases list the indices of the attention layers.
std::vector<bool> read_attention_layers(const Config& config) {
  std::vector<bool> layers(read_layer_count(config), !config.has("full_attn_idxs"));
  if (config.has("layer_types")) {
    layers = layers_of_type(config, "layer_types", config.texts("layer_types"), "full_attention", "conv");
    layers.resize(read_layer_count(config));
    return layers;
  }
  for (const int32_t index : config.ids("full_attn_idxs")) {
    if (index < std::ssize(layers)) layers[index] = true;
  }
  return layers;
}

GroupedSettings read_attention(const Config& config) {
  GroupedSettings attention = read_grouped_attention(config);
  attention.qkv_bias = attention.output_bias = false;
  attention.qk_norm = GroupedSettings::QkNorm::PerHead;
  attention.names = {.output = "out_proj", .q_norm = "q_layernorm", .k_norm = "k_layernorm"};
  return attention;
}

// A dense model may state the width of an ungated MLP with as many weights, as the first Llama did.
int64_t read_mlp_width(const Config& config) {
  if (has_experts(config)) return config.size("intermediate_size");
  const char* key = config.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size";
  if (!config.flag("block_auto_adjust_ff_dim", true)) return config.size(key);
  int64_t width = 2 * config.size(key) / 3;
  if (config.has("block_ffn_dim_multiplier")) {
    const double scaled = config.positive("block_ffn_dim_multiplier") * static_cast<double>(width);
    if (scaled > 0x1p30) config.refuse("block_ffn_dim_multiplier", "which makes the MLP too wide");
    width = round_up(static_cast<int64_t>(scaled), config.size("block_multiple_of"));
  }
  if (width == 0) config.refuse(key, "which leaves the MLP no width");
  return width;
}

MixtureSettings read_experts(const Config& config) {
  MixtureSettings experts = read_mixture(config, "num_experts", "moe_intermediate_size");
  experts.rule.sigmoid = true;
  experts.rule.normalize = config.flag("norm_topk_prob", true);
  experts.rule.scale = static_cast<float>(config.number("routed_scaling_factor"));
  experts.names.block = experts.names.stored_block = "feed_forward";
  experts.names.experts.matrices = {"w1", "w3", "w2"};
  if (config.flag("use_expert_bias", true)) experts.names.choice_bias = "expert_bias";
  return experts;
}

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  const PreNormSettings norms{
      .norm = read_norm(config), .mixer_norm = "operator_norm", .feed_forward_norm = "ffn_norm"};
  const GroupedSettings attention = read_attention(config);
  const Maker<TokenMixer> conv = gated_short_conv(read_taps(config, "conv_L_cache"), config.flag("conv_bias", false));
  const MlpSettings dense{.inner = read_mlp_width(config), .names = {"feed_forward", "w1", "w3", "w2"}};
  const std::vector<bool> attends = read_attention_layers(config);
  const size_t dense_layers = has_experts(config) ? config.count("num_dense_layers") : attends.size();
  const auto layer = [&](size_t index) {
    return pre_norm_layer(norms, attends[index] ? grouped_attention(attention) : conv,
                          index < dense_layers ? mlp(dense) : mixture(read_experts(config)));
  };
  // Despite its name, this norm follows the last layer.
  return make_decoder(config, stored,
                      {.layer = layer, .head = {.norm = norms.norm, .norm_name = "model.embedding_norm"}});
}

void complete(const Config& config, Json& completed) {
  completed["rms_norm_eps"] = config.positive("norm_eps");
  if (!config.flag("tie_embedding", true)) completed["tie_word_embeddings"] = false;
}

void spell_out(const Config& config, Json& written) {
  const GroupedSettings attention = read_attention(config);
  if (attention.rope.type != "default")
    config.refuse(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters", kMlxLacksIt);
  if (attention.shape.head_dim != config.size("hidden_size") / config.size("num_attention_heads"))
    config.refuse("head_dim", kMlxLacksIt);
  if (!config.flag("tie_word_embeddings", true)) config.refuse("tie_word_embeddings", kMlxLacksIt);
  const std::vector<bool> attends = read_attention_layers(config);
  if (std::ranges::count(attends, true) == 0 || std::ranges::count(attends, false) == 0)
    config.refuse("layer_types", "but mlx-lm needs both kinds of layer; use --format hf");
  spell_out_attention_for_mlx(config, attention, written);
  written.erase("full_attn_idxs");
  written["layer_types"] = Json::array();
  for (const bool is_attention : attends) written["layer_types"].push_back(is_attention ? "full_attention" : "conv");
  if (has_experts(config)) return;
  written["block_dim"] = config.size("hidden_size");
  written["block_ff_dim"] = written["intermediate_size"] = read_mlp_width(config);
  written["block_auto_adjust_ff_dim"] = false;
}

constexpr StoredNames::Renamed kMlxDenseMlps[] = {{"feed_forward.w1", "feed_forward.gate_proj"},
                                                  {"feed_forward.w3", "feed_forward.up_proj"},
                                                  {"feed_forward.w2", "feed_forward.down_proj"}};

constexpr std::array kFamilies = {
    Family{.model_type = "lfm2",
           .make = make,
           .defaults = R"({"intermediate_size": 12288, "num_key_value_heads": 8, "max_position_embeddings": 128000,
               "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": true, "conv_bias": false, "conv_L_cache": 3,
               "block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": true})",
           .complete = complete,
           .spell_out_for_mlx = spell_out},
    Family{.model_type = "lfm2_moe",
           .make = make,
           .defaults = R"({"intermediate_size": 7168, "num_key_value_heads": 8, "max_position_embeddings": 128000,
               "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": true, "conv_bias": false, "conv_L_cache": 3,
               "num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792,
               "use_expert_bias": true, "routed_scaling_factor": 1.0, "norm_topk_prob": true})",
           .complete = complete,
           .spell_out_for_mlx = spell_out,
           .mlx_names = StoredNames(kMlxDenseMlps)}};

}  // namespace

std::span<const Family> lfm2_families() { return kFamilies; }

}  // namespace ferrule
