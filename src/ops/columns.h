#pragma once

#include <utility>

#include "ops/context.h"

// For projections whose outputs are used in another order, or in parts.
namespace ferrule::ops {

// See kernel::PackColumns.
Var pack_columns(Context& context, const Var& x, const kernel::PackColumns::Runs& runs);

// Views of the first `count` columns and of the rest. Either both get a gradient, or neither.
std::pair<Var, Var> split_columns(Context& context, const Var& x, int64_t count);

}  // namespace ferrule::ops
