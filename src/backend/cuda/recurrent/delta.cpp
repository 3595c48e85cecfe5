#include "backend/cuda/recurrent/delta.h"

#include "backend/cuda/kernels.h"

namespace ferrule::cuda {

std::string slow_path(const kernel::GatedDelta& /*call*/) { return "Gated DeltaNet runs token by token"; }
std::string slow_path(const kernel::GatedDeltaBackward& call) { return slow_path(call.forward); }

size_t scratch_bytes(const kernel::GatedDelta& /*call*/) { return 0; }
size_t scratch_bytes(const kernel::GatedDeltaBackward& call) { return plain_delta_bytes(call); }

void enqueue(Context& context, const kernel::GatedDelta& call) { enqueue_plain_delta(context, call); }
void enqueue(Context& context, const kernel::GatedDeltaBackward& call) { enqueue_plain_delta(context, call); }

}  // namespace ferrule::cuda
