#include "backend/cuda/kernels.h"
#include "core/error.h"

namespace ferrule::cuda {

void enqueue(Context&, const kernel::GatedGroupNorm&) { throw Error("this kernel is not written yet"); }
void enqueue(Context&, const kernel::GatedGroupNormBackward&) { throw Error("this kernel is not written yet"); }
void enqueue(Context&, const kernel::SelectiveScan&) { throw Error("this kernel is not written yet"); }
void enqueue(Context&, const kernel::SelectiveScanBackward&) { throw Error("this kernel is not written yet"); }
size_t scratch_bytes(const kernel::GatedGroupNormBackward&) { return 0; }
size_t scratch_bytes(const kernel::SelectiveScan&) { return 0; }
size_t scratch_bytes(const kernel::SelectiveScanBackward&) { return 0; }

}  // namespace ferrule::cuda
