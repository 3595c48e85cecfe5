#pragma once

#include "ops/context.h"

namespace ferrule::ops {

struct Normed {
  Var sum;
  Var normed;
};

// Adds the last layer's update, if there is one, to the residual stream, and norms the sum.
// The sum's gradient is passed on only if the normed one gets a gradient too.
Normed add_rms_norm(Context& context, const Var& x, const Var& update, const Weight& weight, float eps,
                    float weight_offset = 0);

// scale * (x + the normed update). The scale is optional, and not trained.
Var add_normed(Context& context, const Var& x, const Var& update, const Weight& weight, float eps, float weight_offset,
               const Tensor& scale);

}  // namespace ferrule::ops
