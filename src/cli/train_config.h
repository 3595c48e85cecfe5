#pragma once

#include <string>

#include "cli/flags.h"

namespace ferrule::cli {

// Applies a YAML file to the flags that the command line left out. Keys are flag names, at the top or in pMetal's
// sections (model, lora, training, dataset), where pMetal's own names work too. Any other key is refused.
void apply_train_config(const std::string& path, Flags& flags);

}  // namespace ferrule::cli
