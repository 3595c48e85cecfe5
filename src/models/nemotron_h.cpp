// NVIDIA's Nemotron-H, which is also Nemotron 3 and 3.5. A layer is one norm and one "mixer": Mamba-2, attention
// without RoPE, experts or an MLP. MLPs have no gate, and square their ReLU.

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "models/family.h"
#include "nn/mamba.h"
#include "nn/mixture.h"
#include "nn/mlp.h"
#include "nn/short_conv.h"

namespace ferrule {
namespace {

constexpr kernel::Activation kSquaredRelu{kernel::Activation::Kind::SquaredRelu};

// The letters of hybrid_override_pattern.
constexpr char kMamba = 'M';
constexpr char kAttention = '*';
constexpr char kExperts = 'E';
constexpr char kMlp = '-';

constexpr std::array<std::pair<std::string_view, char>, 6> kLayerTypes = {{{"linear_attention", kMamba},
                                                                           {"mamba", kMamba},
                                                                           {"full_attention", kAttention},
                                                                           {"attention", kAttention},
                                                                           {"moe", kExperts},
                                                                           {"mlp", kMlp}}};

const char* pattern_key(const Config& config) {
  for (const char* key : {"layers_block_type", "layer_types"}) {
    if (config.has(key)) return key;
  }
  return "hybrid_override_pattern";
}

// A letter for each layer.
std::string read_pattern(const Config& config) {
  const std::string_view key = pattern_key(config);
  std::string pattern;
  if (key == "hybrid_override_pattern") {
    pattern = config.text(key);
    if (pattern.find_first_not_of({kMamba, kAttention, kExperts, kMlp}) != std::string::npos)
      config.refuse(key, "but its letters must be M, *, E and -");
  } else {
    for (const std::string& type : config.texts(key)) {
      const auto known = std::ranges::find(kLayerTypes, type, &std::pair<std::string_view, char>::first);
      if (known == kLayerTypes.end()) config.refuse(key, "but only mamba, attention, moe and mlp are supported");
      pattern += known->second;
    }
  }
  if (pattern.empty()) config.refuse(key, "but a model needs a layer");
  return pattern;
}

// time_step_min and time_step_max only shape the first values of dt_bias. This key alone clamps the steps.
void require_unlimited_steps(const Config& config) {
  constexpr const char* kKey = "time_step_limit";
  const Json unlimited = Json::array({0, Json{{"__float__", "Infinity"}}});
  if (config.has(kKey) && config.json().at(kKey) != unlimited)
    config.refuse(kKey, "but only [0, Infinity] is supported");
}

// The width is heads * head_dim, whatever `expand` says.
MambaSettings read_mamba(const Config& config) {
  constexpr int64_t kMaxHeads = 4096;
  config.choice("mamba_hidden_act", {"silu", "swish"});
  require_unlimited_steps(config);
  const ops::MambaShape shape{.heads = config.size_up_to("mamba_num_heads", kMaxHeads),
                              .head_dim = config.size_up_to("mamba_head_dim", kernel::kMaxScanHeadDim),
                              .groups = config.size("n_groups"),
                              .state_dim = config.size_up_to("ssm_state_size", kernel::kMaxScanStateDim),
                              .taps = read_taps(config, "conv_kernel")};
  if (shape.heads % shape.groups != 0) config.refuse("n_groups", "but must divide mamba_num_heads");
  return {shape, read_norm(config).eps, config.flag("use_conv_bias", true), config.flag("use_bias", false)};
}

// Configs have a rope_theta, which nothing reads.
GroupedSettings read_attention(const Config& config) {
  config.require("attention_bias", "false");
  config.require("sliding_window", "null");
  GroupedSettings attention = read_grouped_attention(config, 128, Rotation::None);
  attention.names.block = "mixer";
  return attention;
}

MlpSettings read_mlp(const Config& config) {
  return {.inner = config.size("intermediate_size"),
          .bias = config.flag("mlp_bias", false),
          .activation = kSquaredRelu,
          .names = {.block = "mixer"}};
}

MixtureSettings read_experts(const Config& config) {
  MixtureSettings experts = read_mixture(config, "n_routed_experts", "moe_intermediate_size");
  read_expert_groups(config, experts);
  experts.rule.sigmoid = true;
  experts.rule.normalize = config.flag("norm_topk_prob", true);
  experts.rule.scale = static_cast<float>(config.number("routed_scaling_factor"));
  experts.shared_inner = config.size("moe_shared_expert_intermediate_size");
  experts.activation = kSquaredRelu;
  experts.latent = config.has("moe_latent_size") ? config.size("moe_latent_size") : 0;
  experts.mlp_bias = config.flag("mlp_bias", false);
  experts.names.block = experts.names.stored_block = "mixer";
  experts.names.choice_bias = "gate.e_score_correction_bias";
  experts.names.experts.stacks = {"", "switch_mlp.fc1", "switch_mlp.fc2"};
  return experts;
}

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  config.choice("mlp_hidden_act", {"relu2"});
  const NormSettings norm = read_norm(config);
  const std::string pattern = read_pattern(config);
  const auto layer = [&](size_t index) {
    switch (pattern[index]) {
      case kMamba:
        return one_part_layer(norm, "norm", mamba(read_mamba(config)));
      case kAttention:
        return one_part_layer(norm, "norm", grouped_attention(read_attention(config)));
      case kExperts:
        return one_part_layer(norm, "norm", mixture(read_experts(config)));
      default:
        return one_part_layer(norm, "norm", mlp(read_mlp(config)));
    }
  };
  return make_decoder(config, stored, {.layer = layer, .head = {.norm = norm, .norm_name = "model.norm_f"}});
}

void complete(const Config& config, Json& completed) {
  // As in transformers, these older names win.
  for (const auto& [older, key] : {std::pair{"mamba_n_groups", "n_groups"},
                                   {"mamba_d_conv", "conv_kernel"},
                                   {"mamba_dt_limit", "time_step_limit"},
                                   {"mamba_conv_bias", "use_conv_bias"}}) {
    if (config.has(older)) completed[key] = config.json().at(older);
  }
  completed["rms_norm_eps"] = config.positive("layer_norm_epsilon");
  const int64_t layers = std::ssize(read_pattern(config));
  if (config.size("num_hidden_layers", layers) != layers)
    config.refuse("num_hidden_layers", format_text("but {} has {} layers", pattern_key(config), layers));
  completed["num_hidden_layers"] = layers;
}

void spell_out(const Config& config, Json& written) {
  const std::string pattern = read_pattern(config);
  if (pattern.find(kMamba) == std::string::npos || pattern.find(kAttention) == std::string::npos)
    config.refuse(pattern_key(config), "but mlx-lm needs both Mamba and attention layers; use --format hf");
  if (config.flag("tie_word_embeddings", false))
    config.refuse("tie_word_embeddings", "which mlx-lm would ignore; use --format hf");
  for (const char* key : {"layers_block_type", "layer_types", "time_step_limit"}) written.erase(key);
  written["hybrid_override_pattern"] = pattern;
  written["mamba_proj_bias"] = config.flag("use_bias", false);
  written["n_shared_experts"] = 1;
}

constexpr std::array kFamilies = {Family{
    .model_type = "nemotron_h",
    .make = make,
    .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "attention_bias": false,
        "intermediate_size": 21504, "mlp_bias": false, "layer_norm_epsilon": 1e-5, "mamba_num_heads": 128,
        "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128, "conv_kernel": 4, "use_conv_bias": true,
        "use_bias": false, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1,
        "norm_topk_prob": true})",
    .complete = complete,
    .spell_out_for_mlx = spell_out,
    .stored_names = StoredNames::backbone(),
    .mlx_names = StoredNames::backbone()}};

}  // namespace

std::span<const Family> nemotron_h_families() { return kFamilies; }

}  // namespace ferrule
