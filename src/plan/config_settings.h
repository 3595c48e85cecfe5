#pragma once

#include <span>
#include <string>

#include "nn/config.h"

namespace ferrule {

// The config with each KEY=VALUE in it. A value is JSON, or else text. Throws InputError for a key that nothing reads.
Config with_settings(const Config& config, std::span<const std::string> settings);

}  // namespace ferrule
