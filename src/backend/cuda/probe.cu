#include "backend/cuda/kernels.h"
#include "core/error.h"

namespace ferrule::cuda {
namespace {

// Compiled like all other kernels, so the driver picks the same kind of code for it.
__global__ void probe_kernel() {}

}  // namespace

std::optional<Gpu> probe_gpu(const cudaDeviceProp& properties) {
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, probe_kernel);
  // A GPU that the build has no machine code for needs the driver to compile our PTX.
  if (status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "looking for the driver");
    throw InputError(
        "the NVIDIA driver is too old: it supports CUDA {}.{}, and cannot compile this build's PTX of CUDA {}.{} for "
        "the "
        "{}; update the driver, or build with -DFERRULE_CUDA_ARCHITECTURES={}{}",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, properties.name,
        properties.major, properties.minor);
  }
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return std::nullopt;
  }
  check(status, "loading the kernels");
  return Gpu{.multiprocessors = properties.multiProcessorCount,
             .overlaps_launches = code.ptxVersion >= 90,
             .hopper = properties.major == 9};
}

}  // namespace ferrule::cuda
