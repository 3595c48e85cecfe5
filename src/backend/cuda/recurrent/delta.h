#pragma once

#include "backend/cuda/recurrent/recurrent.h"

// The kernels of Gated DeltaNet, among which delta.cpp chooses.
namespace ferrule::cuda {

// Token by token in float32, for any type, size and alignment.
void enqueue_plain_delta(Context& context, const kernel::GatedDelta& call);
void enqueue_plain_delta(Context& context, const kernel::GatedDeltaBackward& call);
size_t plain_delta_bytes(const kernel::GatedDeltaBackward& call);

}  // namespace ferrule::cuda
