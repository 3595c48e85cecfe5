#pragma once

#include "backend/kernels/recurrent.h"
#include "backend/mlx/lazy_memory.h"

namespace ferrule::mlx {

// A call with states, on our own kernel. MLX's takes states in another layout and returns new ones, so decoding would
// copy each of them three times for every token.
void run_delta_step(const kernel::GatedDelta& call, LazyMemory& memory);

}  // namespace ferrule::mlx
