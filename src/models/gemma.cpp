// Gemma 3 and 4: norms on both sides of each branch, GeGLU, and sliding layers between full ones that have another
// RoPE. Gemma 4 may also have wider heads in the full layers, layers that share keys, per-layer embeddings, and
// experts.

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "models/family.h"
#include "nn/mlp.h"
#include "nn/sandwich_layer.h"

namespace ferrule {
namespace {

constexpr const char* kFull = "full_attention";
constexpr const char* kSliding = "sliding_attention";
constexpr kernel::Activation kGeGlu{kernel::Activation::Kind::GeGlu};

const char* type_of(bool full) { return full ? kFull : kSliding; }
bool is_third(const Config& config) { return config.text("model_type") == "gemma3_text"; }
// The 12B is the dense decoder, whose class knows neither per-layer embeddings nor experts.
bool is_unified(const Config& config) { return config.text("model_type") == "gemma4_unified_text"; }

std::vector<bool> read_full_layers(const Config& config) {
  std::vector<bool> full =
      config.has("layer_types")
          ? layers_of_type(config, "layer_types", config.texts("layer_types"), kFull, kSliding)
          : every_nth_layer(config, is_third(config) ? config.size("sliding_window_pattern", 6) : 6);
  if (!is_third(config)) full.back() = true;  // transformers makes it so
  full.resize(read_layer_count(config));
  return full;
}

// Gemma 3's published configs have older keys, whose scaling is for the full layers alone.
Json rope_parameters(const Config& config, bool full) {
  const Config by_type = config.section("rope_parameters");
  if (!is_third(config) && !by_type.has(type_of(full))) by_type.refuse(type_of(full), "but Gemma 4 needs it");
  Json own = by_type.section(type_of(full)).json();
  if (!is_third(config)) return own;
  if (full) own.update(config.section("rope_scaling").json());
  own.emplace("rope_theta", full ? config.positive("rope_theta", 1e6) : config.positive("rope_local_base_freq", 1e4));
  return own;
}

// The heads of a Gemma 4 layer where they differ from the model's. Transformers saves them for each layer.
Json own_heads(const Config& config, size_t layer, bool full) {
  Json heads = Json::object();
  if (!config.has("per_layer_config")) {
    if (full) heads["head_dim"] = config.size("global_head_dim", 512);
    if (full && config.flag("attention_k_eq_v", false) && config.has("num_global_key_value_heads"))
      heads["num_key_value_heads"] = config.size("num_global_key_value_heads");
    return heads;
  }
  const Config layers = config.section("per_layer_config");
  for (const auto& [key, value] : layers.json().items()) {
    size_t index = 0;
    if (std::from_chars(key.data(), key.data() + key.size(), index).ptr != key.data() + key.size())
      config.refuse("per_layer_config", "but its keys must be numbers of layers");
    if (index == layer) heads = layers.section(key).json();
  }
  if (heads.size() > heads.count("head_dim") + heads.count("num_key_value_heads"))
    config.refuse("per_layer_config", "but only head_dim and num_key_value_heads may differ between layers");
  return heads;
}

// It is read from the config of a model whose layers are all like this one.
GroupedSettings read_attention(const Config& config, size_t layer, bool full) {
  Json own = config.json();
  if (!is_third(config)) own.update(own_heads(config, layer, full));
  own.erase("rope_scaling");
  Json& rope = own["rope_parameters"] = rope_parameters(config, full);
  // Proportional RoPE pairs the halves of the whole head, and leaves the slower pairs still. Partial RoPE would not.
  const Config scaling(rope, config.origin());
  const bool proportional = scaling.text("rope_type", "") == "proportional";
  if (proportional) {
    rope = {{"rope_type", "linear"},
            {"factor", scaling.positive("factor", 1)},
            {"rope_theta", scaling.positive("rope_theta")}};
  }
  GroupedSettings attention = read_grouped_attention({own, config.origin()});
  if (proportional) {
    std::vector<float>& frequencies = attention.rope.frequencies;
    const double share = scaling.positive("partial_rotary_factor", 1);
    if (share > 1) scaling.refuse("partial_rotary_factor", "but must be at most 1");
    std::fill(frequencies.begin() + static_cast<int64_t>(share * static_cast<double>(frequencies.size())),
              frequencies.end(), 0);
  }
  attention.qk_norm = GroupedSettings::QkNorm::PerHead;
  return attention.with_window(full ? 0 : read_sliding_window(config));
}

DecoderPlan common_plan(const Config& config, const NormSettings& norm) {
  config.choice("hidden_activation", {"gelu_pytorch_tanh"});
  const char* cap = "final_logit_softcapping";
  return {.embedding_scale = static_cast<float>(std::sqrt(static_cast<double>(config.size("hidden_size")))),
          .rounds_embedding_scale = true,
          .head = {.norm = norm, .soft_cap = config.has(cap) ? static_cast<float>(config.positive(cap)) : 0},
          .reads_activation = true};
}

std::unique_ptr<Model> make_third(const Config& config, const StoredForm& stored) {
  if (config.has("attn_logit_softcapping")) config.refuse("attn_logit_softcapping", "but only null is supported");
  config.require("use_bidirectional_attention", "false");
  const NormSettings norm = read_norm(config, 1);
  const std::vector<bool> full = read_full_layers(config);
  DecoderPlan plan = common_plan(config, norm);
  plan.layer = [&](size_t index) {
    GroupedSettings attention = read_attention(config, index, full[index]);
    attention.norm = norm;
    attention.shape.scale = static_cast<float>(1 / std::sqrt(config.positive("query_pre_attn_scalar")));
    return sandwich_layer({norm}, grouped_attention(attention),
                          mlp({.inner = config.size("intermediate_size"), .activation = kGeGlu}));
  };
  return make_decoder(config, stored, plan);
}

// Each of the last layers uses the keys and values of the last earlier layer of its type.
std::vector<SharedKeys::Role> read_sharing(const Config& config, const std::vector<bool>& full) {
  const size_t own = full.size() - std::min<size_t>(config.count("num_kv_shared_layers"), full.size());
  std::vector<SharedKeys::Role> roles(own, SharedKeys::Role::None);
  for (size_t layer = own; layer < full.size(); ++layer) {
    size_t after = own;
    while (after > 0 && full[after - 1] != full[layer]) --after;
    if (after == 0) config.refuse("num_kv_shared_layers", "but an earlier layer of each type must have keys to share");
    if (own_heads(config, after - 1, full[layer]) != own_heads(config, layer, full[layer]))
      config.refuse("per_layer_config", "but layers that share keys must have the same heads");
    roles[after - 1] = SharedKeys::Role::Provides;
    roles.push_back(SharedKeys::Role::Uses);
  }
  return roles;
}

MixtureSettings read_experts(const Config& config) {
  MixtureSettings experts = read_mixture(config, "num_experts", "moe_intermediate_size", "top_k_experts");
  experts.rule.normalize = true;
  experts.activation = kGeGlu;
  experts.names = {.block = "",
                   .stored_block = "",
                   .router = "router.proj",
                   .stored_router = "router.proj",
                   .experts = {.fused_gate_up = "experts.gate_up_proj",
                               .fused_down = "experts.down_proj",
                               .stacks = {"experts.switch_glu.gate_proj", "experts.switch_glu.up_proj",
                                          "experts.switch_glu.down_proj"}}};
  return experts;
}

std::unique_ptr<Model> make_fourth(const Config& config, const StoredForm& stored) {
  config.choice("use_bidirectional_attention", {"vision"});
  if (is_unified(config)) {
    config.require("hidden_size_per_layer_input", "0");
    config.require("enable_moe_block", "false");
  }
  SandwichSettings layer{.norm = read_norm(config),
                         .input_width = config.count("hidden_size_per_layer_input", 0),
                         .input_activation = kGeGlu,
                         .scaled = true};
  if (config.flag("enable_moe_block", false)) layer.experts = read_experts(config);
  const std::vector<bool> full = read_full_layers(config);
  const std::vector<SharedKeys::Role> sharing = read_sharing(config, full);
  DecoderPlan plan = common_plan(config, layer.norm);
  if (layer.input_width > 0) {
    const int64_t rows = config.size("vocab_size_per_layer_input");
    if (rows < config.size("vocab_size"))
      config.refuse("vocab_size_per_layer_input", "but must be at least vocab_size");
    plan.layer_inputs = per_layer_inputs(rows, config.size_up_to("hidden_size_per_layer_input", 1 << 16), layer.norm);
  }
  plan.layer = [&](size_t index) {
    GroupedSettings attention = read_attention(config, index, full[index]);
    attention.shape.scale = 1;
    attention.norms_values = true;
    attention.values_are_keys = full[index] && config.flag("attention_k_eq_v", false);
    attention.shared = {sharing[index], type_of(full[index])};
    const bool wide = sharing[index] == SharedKeys::Role::Uses && config.flag("use_double_wide_mlp", false);
    return sandwich_layer(layer, grouped_attention(attention),
                          mlp({.inner = config.size("intermediate_size") * (wide ? 2 : 1), .activation = kGeGlu}));
  };
  return make_decoder(config, stored, plan);
}

void refuse_for_mlx(const Config& config, const char* key) {
  config.refuse(key, "which mlx-lm lacks; use --format hf");
}

// mlx-lm reads only the older keys.
void spell_out_third(const Config& config, Json& written) {
  if (config.has("final_logit_softcapping")) refuse_for_mlx(config, "final_logit_softcapping");
  if (config.flag("attention_bias", false)) refuse_for_mlx(config, "attention_bias");
  const std::vector<bool> full = read_full_layers(config);
  const auto interval = static_cast<size_t>(std::ranges::find(full, true) - full.begin()) + 1;
  if (full != every_nth_layer(config, interval) || interval > full.size())
    config.refuse(config.has("layer_types") ? "layer_types" : "num_hidden_layers",
                  "but mlx-lm needs full layers in equal intervals; use --format hf");
  const Rope local = read_attention(config, 0, false).rope;
  if (local.type != "default") refuse_for_mlx(config, "rope_parameters");
  spell_out_rope_for_mlx(config, read_attention(config, 0, true).rope, written);
  written["rope_local_base_freq"] = local.theta;
  written["sliding_window_pattern"] = interval;
}

// mlx-lm has one shape of heads for each type of layer, and other defaults.
void spell_out_fourth(const Config& config, Json& written) {
  if (config.flag("attention_bias", false)) refuse_for_mlx(config, "attention_bias");
  const std::vector<bool> full = read_full_layers(config);
  const ops::AttentionShape global = read_attention(config, full.size() - 1, true).shape;
  written["global_head_dim"] = global.head_dim;
  written["num_global_key_value_heads"] = global.kv_heads;
  written["layer_types"] = Json::array();
  written.erase("per_layer_config");
  const Config spelled(written, config.origin());
  for (size_t layer = 0; layer < full.size(); ++layer) {
    const auto heads_in = [&](const Config& source) {
      const ops::AttentionShape shape = read_attention(source, layer, full[layer]).shape;
      return std::pair(shape.head_dim, shape.kv_heads);
    };
    if (heads_in(spelled) != heads_in(config)) refuse_for_mlx(config, "per_layer_config");
    written["layer_types"].push_back(type_of(full[layer]));
  }
  written.emplace("final_logit_softcapping", nullptr);
  written.emplace("hidden_size_per_layer_input", 0);
  written["model_type"] = "gemma4_text";
}

void complete(const Config& config, Json& completed) {
  if (config.has("rope_parameters")) return;
  completed["rope_parameters"] = {
      {kSliding, {{"rope_type", "default"}, {"rope_theta", 1e4}}},
      {kFull, {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}, {"rope_theta", 1e6}}}};
}

constexpr std::string_view kDefaults = R"({"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
    "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131072, "tie_word_embeddings": true,
    "vocab_size": 262144, "num_hidden_layers": 30})";

constexpr std::array kFamilies = {
    Family{.model_type = "gemma3_text",
           .make = make_third,
           .defaults = R"({"vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256,
               "sliding_window": 4096})",
           .shared_defaults = kDefaults,
           .multimodal_type = "gemma3",
           .text_class = "Gemma3ForCausalLM",
           .keeps_nesting = true,
           .spell_out_for_mlx = spell_out_third},
    Family{.model_type = "gemma4_text",
           .make = make_fourth,
           .defaults = R"({"sliding_window": 512,
               "num_kv_shared_layers": 0, "use_double_wide_mlp": false, "hidden_size_per_layer_input": 256,
               "vocab_size_per_layer_input": 262144})",
           .shared_defaults = kDefaults,
           .complete = complete,
           .multimodal_type = "gemma4",
           .text_class = "Gemma4ForCausalLM",
           .keeps_nesting = true,
           .spell_out_for_mlx = spell_out_fourth},
    Family{.model_type = "gemma4_unified_text",
           .make = make_fourth,
           .defaults = R"({"sliding_window": 1024,
               "num_kv_shared_layers": 0, "use_double_wide_mlp": false, "max_position_embeddings": 262144})",
           .shared_defaults = kDefaults,
           .complete = complete,
           .multimodal_type = "gemma4_unified",
           .text_class = "Gemma4UnifiedForCausalLM",
           .keeps_nesting = true,
           .spell_out_for_mlx = spell_out_fourth}};

}  // namespace

std::span<const Family> gemma_families() { return kFamilies; }

}  // namespace ferrule
