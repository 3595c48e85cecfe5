#pragma once

#include <string>

#include "settings/table.h"

namespace ferrule {

// Applies a YAML file to the settings that the command line left out. Keys are flag names, at the top or in pMetal's
// sections (model, lora, training, dataset), where pMetal's own names work too. Any other key is refused.
void apply_config_file(const std::string& path, settings::Table& table);

}  // namespace ferrule
