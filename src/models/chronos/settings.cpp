#include "models/chronos/settings.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "nn/grouped_attention.h"

namespace ferrule::chronos {
namespace {

constexpr int64_t kMaxDepth = 64;
constexpr int64_t kMaxSharedExperts = 4096;  // in all layers; each is an MLP of its own

void refuse_what_is_left_out(const Config& config) {
  for (const char* key : {"inference_rope_scaling", "rope_train_scaling", "modalities", "recurrent_later_topk",
                          "recurrent_later_groups"}) {
    const Json value = config.json().value(key, Json());
    if (!value.empty() && value != false && value != 0) config.refuse(key, "which is not supported; remove it");
  }
  if (!config.flag("use_moe", true)) config.refuse("use_moe", "but only models with experts are supported");
  config.choice("hidden_act", {"silu", "swish"});
}

LaterPasses read_later_passes(const Config& config) {
  if (config.has("recurrent_attention_mode")) {
    return static_cast<LaterPasses>(
        config.choice("recurrent_attention_mode", {"shared_first", "per_iteration", "first_only"}));
  }
  if (config.count("architecture_version", 3) >= 3 && !config.has("recurrent_latent_refinement"))
    return LaterPasses::ShareKeys;
  return config.flag("recurrent_latent_refinement", true) ? LaterPasses::SkipAttention : LaterPasses::MakeKeys;
}

void read_steps(const Config& config, LoopSettings& loop) {
  const double least = config.number("recurrent_dt_min", 0.05);
  const double most = config.number("recurrent_dt_max", 1);
  const double first = config.number("recurrent_dt_init", 0.25);
  if (least < 0 || least >= most || most > 1e6 || std::abs(first) > 1e6)
    throw InputError("{}: the loop's step sizes need 0 <= recurrent_dt_min < recurrent_dt_max <= 1e6", config.origin());
  const double share = std::clamp((first - least) / (most - least), 1e-6, 1 - 1e-6);
  loop.step_by_sigmoid = config.choice("recurrent_dt_param", {"clamp", "sigmoid"}) == 1;
  loop.first_step = static_cast<float>(loop.step_by_sigmoid ? std::log(share / (1 - share)) : first);
  loop.least_step = static_cast<float>(least);
  loop.most_step = static_cast<float>(most);
}

void read_halting(const Config& config, LoopSettings& loop) {
  loop.halts = config.flag("adaptive_halting", false) && config.text("recurrent_strategy", "") != "fixed";
  const std::array starts = {config.number("depth_schedule_warmup_fraction", 0.25), 0.0, 2.0};
  loop.halts_from = starts.at(config.choice("depth_schedule", {"fixed_then_adaptive", "adaptive", "fixed"}));
  loop.least_depth = std::min(config.size("min_recurrent_depth", 1), loop.depth);
  loop.threshold = static_cast<float>(std::clamp(config.number("halting_threshold", 0.99), 1e-6, 1.0));
}

LoopSettings read_loop(const Config& config) {
  const auto layers = static_cast<int64_t>(read_layer_count(config));
  const int64_t prelude = config.count("prelude_layers", 0);
  const int64_t middle = layers - prelude - config.count("coda_layers", 0);
  if (middle < 1)
    throw InputError("{}: prelude_layers and coda_layers leave none of the {} layers", config.origin(), layers);
  if (config.size("recurrent_groups", middle) != middle)
    config.refuse("recurrent_groups", format_text("but {} layers lie between the prelude and the coda", middle));
  LoopSettings loop{.depth = config.flag("recurrent_enabled", true) ? config.size("recurrent_depth", 1) : 1,
                    .first = static_cast<size_t>(prelude),
                    .end = static_cast<size_t>(prelude + middle)};
  if (loop.depth == 1) return loop;
  if (loop.depth > kMaxDepth) config.refuse("recurrent_depth", format_text("but at most {} is supported", kMaxDepth));
  if (config.size("max_inference_depth", loop.depth) != loop.depth)
    config.refuse("max_inference_depth", "but must equal recurrent_depth");
  loop.together = config.choice("recurrent_order", {"layer", "block"}) == 1;
  loop.later_passes = read_later_passes(config);
  read_steps(config, loop);
  read_halting(config, loop);
  return loop;
}

void read_latent_attention(const Config& config, Settings& settings) {
  const int64_t head_dim = settings.attention.head_dim;
  const int64_t rotated = config.size("rope_dim", 32);
  if (rotated >= head_dim || rotated % 2 != 0)
    config.refuse("rope_dim", format_text("but must be even, and less than the head's {} elements", head_dim));
  settings.attention.window = config.size("sliding_window_size", 2048);
  settings.latent = config.size("kv_latent_dim", 64);
  if (config.choice("rope_layout", {"legacy_sliced", "per_head"}) == 1) {
    settings.latent_frequencies.fill(read_rope(config, rotated).frequencies);
    return;
  }
  for (int64_t i = 0; i < rotated; ++i)
    settings.latent_frequencies.at(2 * i / rotated).push_back(settings.rope.frequencies[i % (head_dim / 2)]);
}

ExpertSettings read_experts(const Config& config) {
  ExpertSettings mixture{read_mixture(config, "num_experts", "moe_intermediate_size")};
  mixture.routed.rule.normalize = config.flag("norm_topk_prob", true);
  mixture.shared_experts = config.count("num_shared_experts", 1);
  if (mixture.shared_experts * static_cast<int64_t>(read_layer_count(config)) > kMaxSharedExperts)
    config.refuse("num_shared_experts", format_text("but all layers together may have {}", kMaxSharedExperts));
  mixture.miss_share = mixture.shared_experts > 0 ? config.number("fallback_mask_prob", 0) : 0;
  if (mixture.miss_share < 0 || mixture.miss_share > 0.99)
    config.refuse("fallback_mask_prob", "but must be from 0 to 0.99");
  mixture.keeps_choices = config.choice("router_scope", {"per_iteration", "shared"}) == 1;
  if (mixture.keeps_choices && !mixture.routed.rule.normalize)
    config.refuse("router_scope", "which needs norm_topk_prob");
  return mixture;
}

}  // namespace

Settings read_settings(const Config& config) {
  refuse_what_is_left_out(config);
  const GroupedSettings attention = read_grouped_attention(config);
  Settings settings{.attention = attention.shape,
                    .eps = static_cast<float>(attention.norm.eps),
                    .rope = attention.rope,
                    .mixture = read_experts(config),
                    .loop = read_loop(config)};
  if (config.flag("use_hybrid_attention", true)) read_latent_attention(config, settings);
  return settings;
}

}  // namespace ferrule::chronos
