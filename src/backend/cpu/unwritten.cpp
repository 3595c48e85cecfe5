#include "backend/cpu/kernels.h"
#include "core/error.h"

namespace ferrule::cpu {

void run(const kernel::AddNormed&, const Team&) { throw Error("this kernel is not written yet"); }

}  // namespace ferrule::cpu
