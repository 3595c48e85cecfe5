#include "nn/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.h"

namespace ferrule {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Slows each frequency by `factor` to the degree that slowed(index, frequency) gives, from 0 to 1.
template <class Slowed>
void stretch(Rope& rope, double factor, Slowed slowed) {
  for (size_t i = 0; i < rope.frequencies.size(); ++i) {
    const double frequency = rope.frequencies[i];
    const double share = std::clamp(slowed(static_cast<double>(i), frequency), 0.0, 1.0);
    rope.frequencies[i] = static_cast<float>(frequency * (1 - share) + frequency / factor * share);
  }
}

void apply_llama3(Rope& rope, const Config& scaling, double original) {
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) scaling.refuse("high_freq_factor", "but must be above low_freq_factor");
  stretch(rope, scaling.positive("factor"),
          [&](double, double frequency) { return 1 - (original * frequency / kTurn - low) / (high - low); });
}

double yarn_gain(double factor, double weight) { return factor <= 1 ? 1 : 1 + 0.1 * weight * std::log(factor); }

Config scaling_of(const Config& config) {
  return config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
}

void apply_yarn(Rope& rope, const Config& scaling, double original, double theta) {
  const double factor = rope.factor;
  const double dims = 2 * static_cast<double>(rope.frequencies.size());
  const auto index_at = [&](double turns) {
    return dims * std::log(original / (turns * kTurn)) / (2 * std::log(theta));
  };
  double low = index_at(scaling.positive("beta_fast", 32));
  double high = index_at(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, dims - 1);
  stretch(rope, factor, [&](double index, double) { return (index - low) / (high == low ? 0.001 : high - low); });

  const auto gain = [&](double weight) { return yarn_gain(factor, weight); };
  const double upper = scaling.number("mscale", 0);
  const double lower = scaling.number("mscale_all_dim", 0);
  const double magnitude = upper != 0 && lower != 0 ? gain(upper) / gain(lower) : gain(1);
  rope.magnitude = static_cast<float>(scaling.positive("attention_factor", magnitude));
  rope.context = std::max(rope.context, static_cast<int64_t>(std::min(original * factor, 0x1p30)));
}

}  // namespace

void refuse_partial_rotation(const Config& config) {
  for (const Config& source : {config, scaling_of(config)}) {
    if (source.number("partial_rotary_factor", 1) != 1)
      source.refuse("partial_rotary_factor", "but only 1 is supported");
  }
}

int64_t read_rotated_dims(const Config& config, int64_t head_dim) {
  const auto dims_at = [&](const Config& source) {
    return std::floor(source.positive("partial_rotary_factor") * static_cast<double>(head_dim));
  };
  std::optional<double> dims;
  const auto take = [&](const Config& source, const char* key, double value) {
    if (value < 2 || value > static_cast<double>(head_dim) || std::fmod(value, 2) != 0) {
      source.refuse(key, format_text("but must rotate an even number of a head's {} elements", head_dim));
    }
    if (dims && *dims != value) source.refuse(key, format_text("but another setting rotates {} elements", *dims));
    dims = value;
  };
  if (config.has("rotary_dim")) take(config, "rotary_dim", static_cast<double>(config.size("rotary_dim")));
  for (const Config& source : {config, scaling_of(config)}) {
    if (source.has("partial_rotary_factor")) take(source, "partial_rotary_factor", dims_at(source));
  }
  return dims ? static_cast<int64_t>(*dims) : head_dim;
}

Rope read_rope(const Config& config, int64_t rotated_dims) {
  const Config scaling = scaling_of(config);
  for (const char* layer_type : {"full_attention", "sliding_attention"}) {
    if (scaling.has(layer_type)) scaling.refuse(layer_type, "but RoPE settings per layer type are not supported");
  }
  // mlx-lm's and SmolLM's names for rotating neighbours instead of halves.
  for (const char* key : {"rope_traditional", "rope_interleaved"}) {
    if (config.flag(key, false)) config.refuse(key, "but these architectures rotate the two halves of a head");
  }
  const double theta = scaling.positive(
      "rope_theta", config.section("rope_parameters").positive("rope_theta", config.positive("rope_theta", 10000)));

  const char* type_key = scaling.has("rope_type") ? "rope_type" : "type";
  Rope rope{.scaling = scaling,
            .type = scaling.text(type_key, "default"),
            .theta = theta,
            .context = config.size("max_position_embeddings", 2048)};
  rope.original_context = scaling.size("original_max_position_embeddings", rope.context);
  const auto original = static_cast<double>(rope.original_context);
  rope.factor = scaling.positive("factor", static_cast<double>(rope.context) / original);
  for (int64_t i = 0; i < rotated_dims; i += 2) {
    // In float32 steps like transformers, since far positions magnify the last bit.
    const float exponent = static_cast<float>(i) / static_cast<float>(rotated_dims);
    rope.frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }

  const std::string& type = rope.type;
  if (type == "linear") {
    stretch(rope, scaling.positive("factor"), [](double, double) { return 1.0; });
  } else if (type == "llama3") {
    apply_llama3(rope, scaling, original);
  } else if (type == "yarn") {
    apply_yarn(rope, scaling, original, theta);
  } else if (type != "default") {
    scaling.refuse(type_key, "but only default, linear, llama3 and yarn are supported");
  }
  if (type != "default") rope.score_gain = std::pow(yarn_gain(rope.factor, scaling.number("mscale_all_dim", 0)), 2);
  const auto is_finite = [](float value) { return std::isfinite(value); };
  if (!is_finite(rope.magnitude) || rope.score_gain > 1e30 || !std::ranges::all_of(rope.frequencies, is_finite)) {
    throw InputError("{}: rope_theta and the RoPE scaling give rotations that are not finite", config.origin());
  }
  return rope;
}

}  // namespace ferrule
