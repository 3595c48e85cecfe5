#include "backend/cpu/cpu_device.h"

#include "backend/open_device.h"
#include "core/error.h"

namespace ferrule {

std::vector<std::string> cpu::simd_targets() { return {}; }
std::unique_ptr<Device> cpu::open(const Options&) { throw InputError("this build has no CPU kernels"); }
std::unique_ptr<Device> open_cpu_device(int threads) { return cpu::open({.threads = threads}); }

}  // namespace ferrule
