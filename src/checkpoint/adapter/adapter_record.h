#pragma once

#include <map>
#include <optional>
#include <string>

#include "checkpoint/weight_samples.h"

namespace ferrule {

// What an adapter was trained on. It lies in the metadata of the adapter's safetensors file, since PEFT warns of keys
// in adapter_config.json that it does not know.
struct AdapterRecord {
  using Metadata = std::map<std::string, std::string>;

  WeightSamples base;
  std::string quantize;      // what the base was given while loading; empty for nothing
  bool layers_only = false;  // which spared the embedding and head

  // A checkpoint that someone quantized since is left as it is: a second rounding would only add error.
  bool applies_quantization(bool checkpoint_is_quantized) const {
    return !quantize.empty() && (base.quantized || !checkpoint_is_quantized);
  }

  // Empty if the metadata has none. Throws InputError if it is damaged, or of a newer format.
  static std::optional<AdapterRecord> read(const Metadata& metadata);
  Metadata as_metadata() const;
};

}  // namespace ferrule
