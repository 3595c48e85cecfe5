#pragma once

#include <string>

#include "backend/cuda/context.h"

// What the schedule and the device need of the recurrent kernels, beyond kernels.h.
namespace ferrule::cuda {

// Why the call takes the plain kernels, in words for the user; or nothing.
std::string slow_path(const kernel::CausalConv& call);
std::string slow_path(const kernel::GatedDelta& call);
std::string slow_path(const kernel::GatedDeltaBackward& call);
std::string slow_path(const kernel::SelectiveScan& call);
std::string slow_path(const kernel::SelectiveScanBackward& call);

// Whether a decoding kernel may read the states, their tables and the weights while earlier kernels still run.
bool may_load_early(const Context& context, const kernel::Recurrence& sequences);
bool may_load_early(const Context& context, const kernel::CausalConv& call);

// These do a decoding step's calls in one kernel, or return false and do nothing.
bool enqueue_fused(Context& context, const kernel::GatedDelta& first, const kernel::GatedRmsNorm& second);
bool enqueue_fused(Context& context, const kernel::CausalConv& first, const kernel::GatedDelta& second,
                   const kernel::GatedRmsNorm& third);
bool enqueue_fused(Context& context, const kernel::Map& first, const kernel::CausalConv& second,
                   const kernel::Map& third);

}  // namespace ferrule::cuda
