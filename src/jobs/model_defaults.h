#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "generate/request.h"
#include "nn/config.h"

// The sampling that a model's generation_config.json and the user's settings come to.
namespace ferrule {

// What is not given comes from the preset, then generation_config.json, then Sampling's defaults.
struct SamplingOptions {
  std::string preset = "auto";
  std::optional<double> temperature, top_p, min_p, repetition_penalty, frequency_penalty, presence_penalty;
  std::optional<int64_t> top_k;
};

// `fallback` has what the config does not say.
Sampling default_sampling(const Config& generation_config, Sampling fallback);
Sampling resolve_sampling(const SamplingOptions& given, const Config& generation_config, uint64_t seed);

}  // namespace ferrule
