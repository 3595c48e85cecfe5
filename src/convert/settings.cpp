#include "convert/settings.h"

#include <algorithm>

#include "models/rope.h"

namespace ferrule {
namespace {

int64_t sliding_window(const Config& config, const std::string& family) {
  if (family == "llama" || config.is_null("sliding_window")) return 0;
  if (family != "mistral") {
    const std::vector<std::string> types = config.texts("layer_types");
    const bool any_layer = types.empty() ? config.count("max_window_layers", 28) < config.size("num_hidden_layers")
                                         : std::ranges::count(types, "sliding_attention") > 0;
    if (!config.flag("use_sliding_window", false) || !any_layer) return 0;
  }
  return config.size("sliding_window", 4096);
}

}  // namespace

ExplicitSettings::ExplicitSettings(const Config& config)
    : family(config.text("model_type")),
      heads(config.size("num_attention_heads")),
      kv_heads(config.size("num_key_value_heads", heads)),
      head_dim(config.size("head_dim", family == "qwen3" ? 128 : config.size("hidden_size") / heads)),
      norm_eps(config.positive("rms_norm_eps", 1e-6)),
      window(sliding_window(config, family)),
      rope_scaling(config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters")),
      rope_type(rope_scaling.text(rope_scaling.has("rope_type") ? "rope_type" : "type", "default")),
      rope_theta(rope_scaling.positive(
          "rope_theta", config.section("rope_parameters").positive("rope_theta", config.positive("rope_theta", 1e4)))) {
  const int64_t context = config.size("max_position_embeddings", 2048);
  original_context = rope_scaling.size("original_max_position_embeddings", context);
  rope_factor = rope_scaling.positive("factor", static_cast<double>(context) / static_cast<double>(original_context));
  if (window >= read_rope(config, head_dim).context) window = 0;
}

void refuse_unusual_qwen(const Config& config, const ExplicitSettings& settings, const std::string& program) {
  const std::string reason = "which " + program + " lacks for " + settings.family + "; use --format hf";
  if (settings.family == "qwen3" && config.flag("attention_bias", false)) config.refuse("attention_bias", reason);
  if (settings.family == "qwen2" && settings.head_dim * settings.heads != config.size("hidden_size")) {
    config.refuse("head_dim", reason);
  }
}

}  // namespace ferrule
