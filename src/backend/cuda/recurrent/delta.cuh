#pragma once

#include "backend/cuda/recurrent/decay.cuh"
#include "backend/cuda/recurrent/delta.h"

// What all kernels of Gated DeltaNet share. In their comments, U is what a token writes to the state along its key:
// U = beta * (v - S' k), with S after the token's decay.
namespace ferrule::cuda {

__device__ inline float inverse_norm(float squares) { return rsqrtf(squares + kernel::kDeltaNormEps); }

}  // namespace ferrule::cuda
