#pragma once

#include "ops/batch.h"
#include "ops/context.h"

namespace ferrule::ops {

// From the projection [B | C | u] to C * conv(B * u), with a causal depthwise convolution and no activation. The bias
// is optional, and `state` is an index among the model's states.
Var gated_short_conv(Context& context, const Var& projected, const Weight& filter, const Weight& bias,
                     const Batch& batch, size_t state);

}  // namespace ferrule::ops
