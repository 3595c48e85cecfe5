#pragma once

#include <string>

#include "backend/cuda/context.h"

// What the schedule and the device need of the recurrent kernels, beyond kernels.h.
namespace ferrule::cuda {

// Why the call takes the plain kernels, in words for the user; or nothing.
std::string slow_path(const kernel::GatedDelta& call);
std::string slow_path(const kernel::GatedDeltaBackward& call);

}  // namespace ferrule::cuda
