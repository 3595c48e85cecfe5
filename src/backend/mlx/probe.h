#pragma once

#include <string>

#include "backend/device.h"

namespace ferrule::mlx {

// Runs our Metal kernels once in each type, and compares them with the CPU. Gives what went wrong, or nothing.
std::string probe_own_kernels(Device& device, Device& cpu);

}  // namespace ferrule::mlx
