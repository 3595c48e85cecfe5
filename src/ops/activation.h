#pragma once

#include "ops/context.h"

namespace ferrule::ops {

// Of [gate | up], or of up alone if the activation has no gate.
Var activate(Context& context, const Var& gate_up, const kernel::Activation& activation);

// x * sigmoid(gate). The gate has x's shape, or one column.
Var sigmoid_gate(Context& context, const Var& x, const Var& gate);

}  // namespace ferrule::ops
