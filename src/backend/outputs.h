#pragma once

#include <vector>

#include "backend/kernel.h"

namespace ferrule {

// The tensors that a call writes or adds to, wholly or in part. Optional ones that it lacks are listed as absent.
std::vector<Tensor> outputs_of(const Kernel& call);

}  // namespace ferrule
