// OpenAI's gpt-oss: attention with sinks, in a sliding window at every other layer, and experts with biases and a
// clamped SwiGLU. Its checkpoints interleave each expert's gate and up, and hold the experts in MXFP4 or transposed.

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/log.h"
#include "models/family.h"
#include "nn/mixture.h"

namespace ferrule {
namespace {

void complete(const Config& config, Json& completed) {
  if (!config.has("rope_scaling") && !config.has("rope_parameters")) {
    completed["rope_scaling"] = {
        {"rope_type", "yarn"}, {"factor", 32.0}, {"truncate", false}, {"original_max_position_embeddings", 4096}};
  }
  if (config.has("layer_types")) return;
  Json& types = completed["layer_types"] = Json::array();
  for (size_t layer = 0; layer < read_layer_count(config); ++layer)
    types.push_back(layer % 2 == 0 ? "sliding_attention" : "full_attention");
}

std::vector<bool> read_sliding_layers(const Config& config) {
  std::vector<bool> sliding =
      layers_of_type(config, "layer_types", config.texts("layer_types"), "sliding_attention", "full_attention");
  sliding.resize(read_layer_count(config));
  return sliding;
}

MixtureSettings read_experts(const Config& config) {
  MixtureSettings experts = read_mixture(config, "num_local_experts", "intermediate_size");
  experts.rule.normalize = true;  // the same as a softmax over the chosen logits
  experts.activation = {.kind = kernel::Activation::Kind::ClampedSwiGlu,
                        .limit = static_cast<float>(config.positive("swiglu_limit")),
                        .alpha = static_cast<float>(config.positive("swiglu_alpha"))};
  experts.router_bias = experts.expert_bias = true;
  experts.names.router = experts.names.stored_router = "router";
  experts.names.experts = {.fused_gate_up = "experts.gate_up_proj",
                           .fused_down = "experts.down_proj",
                           .interleaved = true,
                           .transposed = true,
                           .may_be_mxfp4 = true,
                           .stacks = {"experts.gate_proj", "experts.up_proj", "experts.down_proj"}};
  return experts;
}

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored) {
  const NormSettings norm = read_norm(config);
  GroupedSettings attention = read_grouped_attention(config);
  attention.sinks = true;
  const std::vector<bool> sliding = read_sliding_layers(config);
  const MixtureSettings experts = read_experts(config);
  const auto layer = [&](size_t index) {
    const int64_t window = sliding[index] ? config.size("sliding_window") : 0;
    return pre_norm_layer({norm}, grouped_attention(attention.with_window(window)), mixture(experts));
  };
  return make_decoder(config, stored, {.layer = layer, .head = {norm}});
}

void spell_out(const Config& config, Json& written) {
  constexpr std::string_view kReason = "which mlx-lm lacks for gpt-oss; use --format hf";
  for (const auto& [key, only] : {std::pair("swiglu_limit", 7.0), std::pair("swiglu_alpha", 1.702)}) {
    if (config.number(key) != only) config.refuse(key, kReason);
  }
  if (!config.flag("attention_bias", true)) config.refuse("attention_bias", kReason);
  if (config.flag("tie_word_embeddings", false)) config.refuse("tie_word_embeddings", kReason);
  const std::vector<bool> sliding = read_sliding_layers(config);
  if (std::ranges::adjacent_find(sliding, std::not_equal_to()) == sliding.end())
    config.refuse("layer_types", "but mlx-lm needs layers of both types; use --format hf");

  // Every published model has `truncate` off, and mlx-lm runs them all the same. So it is kept, and not refused.
  GroupedSettings attention = read_grouped_attention(config);
  Rope& rope = attention.rope;
  const bool is_untruncated = rope.type == "yarn" && !rope.scaling.flag("truncate", true);
  Json scaling = rope.scaling.json();
  scaling.erase("truncate");
  rope.scaling = {scaling, rope.scaling.origin()};
  spell_out_attention_for_mlx(config, attention, written);
  if (is_untruncated) {
    written["rope_scaling"]["truncate"] = false;
    notice("mlx-lm ignores YaRN's truncate, so its results will differ slightly, as they do for the published gpt-oss");
  }
  if (rope.type == "default") written["rope_scaling"] = {{"rope_type", "default"}};  // else it would mean YaRN
  Json& types = written["layer_types"];
  types.erase(types.begin() + static_cast<ptrdiff_t>(sliding.size()), types.end());
}

constexpr std::array kFamilies = {
    Family{.model_type = "gpt_oss",
           .make = make,
           .defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "attention_bias": true, "sliding_window": 128,
               "max_position_embeddings": 131072, "rope_theta": 150000, "rms_norm_eps": 1e-5, "num_local_experts": 128,
               "num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702})",
           .complete = complete,
           .spell_out_for_mlx = spell_out}};

}  // namespace

std::span<const Family> gpt_oss_families() { return kFamilies; }

}  // namespace ferrule
