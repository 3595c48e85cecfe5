#include "models/family.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"

namespace ferrule {
namespace {

void refuse_what_mlx_ignores(const Rope& rope) {
  if (rope.type != "yarn") return;
  const Config& yarn = rope.scaling;
  constexpr std::string_view kReason = "which mlx-lm would ignore or read otherwise; use --format hf";
  if (yarn.has("attention_factor")) yarn.refuse("attention_factor", kReason);
  if (!yarn.flag("truncate", true)) yarn.refuse("truncate", kReason);
  const double upper = yarn.number("mscale", 1);
  const double lower = yarn.number("mscale_all_dim", 0);
  const bool both_count = yarn.has("mscale") && upper != 0 && lower != 0;
  if (!both_count && (upper != 1 || lower != 0)) yarn.refuse(upper != 1 ? "mscale" : "mscale_all_dim", kReason);
}

Json scaling_for_mlx(const Rope& rope) {
  Json scaling = {{"rope_type", rope.type}, {"factor", rope.factor}};
  if (rope.type != "linear") scaling["original_max_position_embeddings"] = rope.original_context;
  for (const auto& [key, value] : rope.scaling.json().items()) {
    if (!value.is_null() && !scaling.contains(key) && key != "type" && key != "rope_theta") scaling[key] = value;
  }
  return scaling;
}

}  // namespace

std::vector<bool> layers_of_type(const Config& config, const char* key, const std::vector<std::string>& types,
                                 std::string_view wanted, std::string_view other) {
  if (types.size() < read_layer_count(config)) config.refuse(key, "but must have num_hidden_layers entries");
  std::vector<bool> layers;
  for (const std::string& type : types) {
    if (type != wanted && type != other)
      config.refuse(key, format_text("but only {} and {} are supported", wanted, other));
    layers.push_back(type == wanted);
  }
  return layers;
}

std::vector<bool> every_nth_layer(const Config& config, size_t interval) {
  std::vector<bool> layers(read_layer_count(config));
  for (size_t layer = interval - 1; layer < layers.size(); layer += interval) layers[layer] = true;
  return layers;
}

void complete_rotated_share(const Config& config, double usual, Json& completed) {
  constexpr const char* kKey = "partial_rotary_factor";
  if (!config.has(kKey))
    completed[kKey] =
        config.section("rope_scaling").number(kKey, config.section("rope_parameters").number(kKey, usual));
}

// For most families mlx-lm passes over rope_parameters without a word, and it ties the head by default.
void spell_out_rope_for_mlx(const Config& config, const Rope& rope, Json& written) {
  refuse_what_mlx_ignores(rope);
  written["rms_norm_eps"] = read_norm(config).eps;
  written["max_position_embeddings"] = config.size("max_position_embeddings", 2048);
  written["tie_word_embeddings"] = config.flag("tie_word_embeddings", false);
  written["rope_theta"] = rope.theta;
  written.erase("rope_parameters");
  written.erase("rope_scaling");
  if (rope.type != "default") written["rope_scaling"] = scaling_for_mlx(rope);
}

void spell_out_attention_for_mlx(const Config& config, const GroupedSettings& attention, Json& written) {
  spell_out_rope_for_mlx(config, attention.rope, written);
  written["num_key_value_heads"] = attention.shape.kv_heads;
  written["head_dim"] = attention.shape.head_dim;
  if (const int64_t window = attention.rope.effective_window(attention.shape.window); window > 0)
    notice("mlx-lm ignores this model's sliding window, so its results will differ after {} tokens", window);
}

}  // namespace ferrule
