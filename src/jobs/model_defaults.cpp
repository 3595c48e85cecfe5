#include "jobs/model_defaults.h"

#include <map>

namespace ferrule {

Sampling default_sampling(const Config& generation_config, Sampling fallback) {
  const Config& config = generation_config;
  Sampling sampling = std::move(fallback);
  sampling.temperature = config.flag("do_sample", true) ? config.number("temperature", sampling.temperature) : 0;
  sampling.top_k = config.number("top_k", 0) < 0 ? 0 : config.count("top_k", sampling.top_k);
  sampling.top_p = config.number("top_p", sampling.top_p);
  sampling.min_p = config.number("min_p", sampling.min_p);
  sampling.repetition_penalty = config.positive("repetition_penalty", sampling.repetition_penalty);
  if (sampling.temperature < 0) config.refuse("temperature", "but must not be negative");
  if (sampling.top_p < 0 || sampling.top_p > 1) config.refuse("top_p", "but must be from 0 to 1");
  if (sampling.min_p < 0 || sampling.min_p > 1) config.refuse("min_p", "but must be from 0 to 1");
  return sampling;
}

Sampling resolve_sampling(const SamplingOptions& given, const Config& generation_config, uint64_t seed) {
  // pMetal's presets, which follow Qwen's advice.
  const std::map<std::string, Sampling> presets = {
      {"thinking-general", {.temperature = 1, .top_k = 20, .top_p = 0.95}},
      {"thinking-coding", {.temperature = 0.6, .top_k = 20, .top_p = 0.95}},
      {"instruct-general", {.temperature = 0.7, .top_k = 20, .top_p = 0.8, .presence_penalty = 1.5}},
      {"instruct-reasoning", {.temperature = 1, .top_k = 40, .top_p = 1, .presence_penalty = 2}}};
  const Sampling base = given.preset == "auto" ? default_sampling(generation_config, {}) : presets.at(given.preset);
  return {.temperature = given.temperature.value_or(base.temperature),
          .top_k = given.top_k.value_or(base.top_k),
          .top_p = given.top_p.value_or(base.top_p),
          .min_p = given.min_p.value_or(base.min_p),
          .repetition_penalty = given.repetition_penalty.value_or(base.repetition_penalty),
          .frequency_penalty = given.frequency_penalty.value_or(base.frequency_penalty),
          .presence_penalty = given.presence_penalty.value_or(base.presence_penalty),
          .seed = seed};
}

}  // namespace ferrule
