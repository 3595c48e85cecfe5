#pragma once

#include <memory>
#include <string_view>

#include "backend/device.h"

namespace ferrule {

// Opens "cpu", "cuda" or "cuda:N", or throws InputError with the reason. "auto" takes the first GPU
// that works, else the CPU, and says which and why. 0 threads means all usable cores.
std::unique_ptr<Device> open_device(std::string_view name, int threads = 0);

// Defined in cpu/.
std::unique_ptr<Device> open_cpu_device(int threads);

// The CUDA module exports a function of this type and name. It throws InputError where the GPU is absent or
// the build has no code for it.
using OpenCudaDevice = Device*(int index);
constexpr const char* kOpenCudaSymbol = "ferrule_open_cuda_device";

}  // namespace ferrule
