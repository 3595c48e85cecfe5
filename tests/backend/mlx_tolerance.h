#pragma once

#include "backend/twins.h"

namespace ferrule::testing {

// Widens a twin's slack where MLX's kernels round to 16 bits on the way to a result, and ours do not.
void allow_for_mlx(const Kernel& call, Outcomes& outcomes);

}  // namespace ferrule::testing
