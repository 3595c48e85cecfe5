#pragma once

#include <string>

#include "nn/decoder.h"

namespace ferrule {

// The settings that other programs want spelled out, since their defaults or keys are not those of transformers.
struct ExplicitSettings : DecoderSettings {
  explicit ExplicitSettings(const Config& config)
      : DecoderSettings(decoder_settings(*make_model(config))), family(config.text("model_type")) {}

  std::string family;
};

// mlx-lm and llama.cpp both lack some options of the Qwen families. Throws InputError that names `program`.
void refuse_unusual_qwen(const Config& config, const ExplicitSettings& settings, const std::string& program);

// Adds to `config` what mlx-lm reads otherwise in the families with experts. `source` has its family's defaults.
void spell_out_experts_for_mlx(const Config& source, const ExplicitSettings& settings, Json& config);

}  // namespace ferrule
