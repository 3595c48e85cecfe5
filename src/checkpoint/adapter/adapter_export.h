#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/adapter/stored_adapter.h"
#include "checkpoint/staged_output.h"
#include "checkpoint/stored_names.h"

namespace ferrule {

enum class AdapterFormat : uint8_t { Peft, Mlx };

// Writes the adapter as that tool reads it, in float32 unless `dtype` is given. Returns the bytes written.
// An empty `base_model` keeps the name that the adapter has for it. The `companions` are written beside it.
// `names` are those of the base model in that tool.
uint64_t export_adapter(const StoredAdapter& adapter, AdapterFormat format, std::optional<DType> dtype,
                        const std::string& base_model, const OutputTarget& target,
                        std::vector<PlannedFile> companions = {}, const StoredNames& names = {});

}  // namespace ferrule
