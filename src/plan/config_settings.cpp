#include "plan/config_settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "models/registry.h"
#include "train/router_losses.h"

namespace ferrule {
namespace {

// Keys that a config need not have, each between spaces.
constexpr std::string_view kOfAnyModel = " initializer_range max_position_embeddings rms_norm_eps rope_theta ";
constexpr std::string_view kOfMixtures =
    " micro_tokens lookahead_steps layer_aware_lookahead lookahead_input_detach cluster_locality_clusters"
    " cluster_locality_window cluster_locality_mode cluster_locality_objective cluster_locality_budget"
    " cluster_locality_mass cluster_input_detach ";

bool is_known(const Config& config, const std::string& key) {
  const auto lists = [&](std::string_view keys) { return keys.find(' ' + key + ' ') != std::string_view::npos; };
  return with_family_defaults(config).json().contains(key) || std::ranges::count(RouterLossSettings::kKeys, key) > 0 ||
         lists(kOfAnyModel) || lists(kOfMixtures) || lists(family_of(config).optional_keys);
}

Json value_of(const std::string& text) {
  try {
    return parse_json(text, "--set");
  } catch (const InputError&) {
    return text;
  }
}

}  // namespace

Config with_settings(const Config& config, std::span<const std::string> settings) {
  if (settings.empty()) return config;
  Json changed = decoder_config(config).json();
  for (const std::string& setting : settings) {
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) throw InputError("--set {}: it must be KEY=VALUE", setting);
    const std::string key = setting.substr(0, equals);
    if (!is_known(config, key)) throw InputError("--set {}: neither this model nor a loss has such a setting", setting);
    changed[key] = value_of(setting.substr(equals + 1));
  }
  return {changed, config.origin() + " with --set"};
}

}  // namespace ferrule
