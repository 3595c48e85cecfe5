#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/safetensors.h"

namespace ferrule {

// The tensors of a hub model, with their true types and shapes but zeros for values, so that a job can be planned
// without downloading it. `snapshot` is what resolve_model gave for the id. Weights that are in the cache already are
// opened as they are. Empty, with a notice, if the hub cannot be asked.
std::optional<TensorFiles> open_hub_headers(const std::string& hub_id, const std::filesystem::path& snapshot);

}  // namespace ferrule
