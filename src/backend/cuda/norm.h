#pragma once

#include "backend/cuda/context.h"

namespace ferrule::cuda {

// Does both calls in fewer passes, or returns false and does nothing.
bool enqueue_fused(Context& context, const kernel::AddNormed& first, const kernel::AddRmsNorm& second);

}  // namespace ferrule::cuda
