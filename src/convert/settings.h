#pragma once

#include <cstdint>
#include <string>

#include "models/config.h"

namespace ferrule {

// The settings that other programs want spelled out, since their defaults or keys are not those of transformers.
struct ExplicitSettings {
  // Of a config that make_model() has accepted.
  explicit ExplicitSettings(const Config& config);

  std::string family;
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
  double norm_eps;
  int64_t window;  // 0 unless some layer attends to fewer tokens than the context

  Config rope_scaling;
  std::string rope_type;
  double rope_theta;
  int64_t original_context;
  double rope_factor;
};

// mlx-lm and llama.cpp both lack some options of the Qwen families. Throws InputError that names `program`.
void refuse_unusual_qwen(const Config& config, const ExplicitSettings& settings, const std::string& program);

}  // namespace ferrule
