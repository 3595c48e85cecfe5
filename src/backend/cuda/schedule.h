#pragma once

#include "backend/cuda/context.h"

namespace ferrule::cuda {

size_t scratch_bytes_of(const Kernel& call);

// Puts the calls on the context's stream, fusing neighbours where a kernel does both.
void enqueue_all(Context context, std::span<const Kernel> calls);

}  // namespace ferrule::cuda
