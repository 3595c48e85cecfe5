#pragma once

#include "backend/cuda/context.h"

namespace ferrule::cuda {

// As make_thin(), for many tokens in bfloat16 on Hopper.
void make_thin_in_clusters(Context& context, ThinProducts products);

// The same together with the call whose result is their wide values, which saves reading those.
bool can_make_thin_with(const kernel::ActivateBackward& call, ThinProducts products);
void make_thin_with(Context& context, const kernel::ActivateBackward& call, ThinProducts products);

}  // namespace ferrule::cuda
