#pragma once

#include "ops/context.h"

namespace ferrule::ops {

// silu(gate) * up, of [gate | up].
Var swiglu(Context& context, const Var& gate_up);

// x * sigmoid(gate). The gate has x's shape, or one column.
Var sigmoid_gate(Context& context, const Var& x, const Var& gate);

}  // namespace ferrule::ops
