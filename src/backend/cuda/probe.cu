#include "backend/cuda/kernels.h"

namespace ferrule::cuda {
namespace {

// Compiled like all other kernels, so the driver picks the same kind of code for it.
__global__ void probe_kernel() {}

}  // namespace

std::optional<Gpu> probe_gpu(const cudaDeviceProp& properties) {
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, probe_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
      status == cudaErrorUnsupportedPtxVersion) {
    cudaGetLastError();
    return std::nullopt;
  }
  check(status, "loading the kernels");
  return Gpu{.multiprocessors = properties.multiProcessorCount,
             .overlaps_launches = code.ptxVersion >= 90,
             .hopper = properties.major == 9};
}

}  // namespace ferrule::cuda
