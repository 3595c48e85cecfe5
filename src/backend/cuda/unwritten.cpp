#include "backend/cuda/kernels.h"
#include "core/error.h"

namespace ferrule::cuda {

void enqueue(Context&, const kernel::AddNormed&) { throw Error("this kernel is not written yet"); }

}  // namespace ferrule::cuda
