#pragma once

#include <string>
#include <vector>

#include "checkpoint/adapter/adapter_config.h"
#include "nn/model.h"

namespace ferrule {

// Fills the config's two lists of targets from the names that a user gave, so that PEFT picks the same modules.
// Without names: every Linear of the kind Projection. Throws InputError for a name
// that picks nothing, or what cannot be trained.
void set_targets(const Model& model, const std::vector<std::string>& names, AdapterConfig& config);

}  // namespace ferrule
