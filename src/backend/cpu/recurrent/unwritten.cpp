#include "backend/cpu/kernels.h"
#include "core/error.h"

namespace ferrule::cpu {

void run(const kernel::GatedGroupNorm&, const Team&) { throw Error("this kernel is not written yet"); }
void run(const kernel::GatedGroupNormBackward&, const Team&) { throw Error("this kernel is not written yet"); }
void run(const kernel::SelectiveScan&, const Team&) { throw Error("this kernel is not written yet"); }
void run(const kernel::SelectiveScanBackward&, const Team&) { throw Error("this kernel is not written yet"); }
size_t scratch_bytes(const kernel::GatedGroupNormBackward&, int) { return 0; }
size_t scratch_bytes(const kernel::SelectiveScan&, int) { return 0; }
size_t scratch_bytes(const kernel::SelectiveScanBackward&, int) { return 0; }

}  // namespace ferrule::cpu
