#pragma once

#include "ops/context.h"

namespace ferrule::ops {

// silu(gate) * up, of [gate | up].
Var swiglu(Context& context, const Var& gate_up);

}  // namespace ferrule::ops
