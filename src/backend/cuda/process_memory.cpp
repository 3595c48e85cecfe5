#include "backend/cuda/process_memory.h"

#include <array>
#include <climits>
#include <vector>

#include "backend/cuda/context.h"
#include "core/error.h"
#include "core/os.h"

namespace ferrule::cuda {
namespace {

// NVML comes with the driver, and not every toolkit has its header. This is nvmlProcessInfo_v2_t.
struct ProcessInfo {
  unsigned pid;
  unsigned long long used_bytes;  // ULLONG_MAX if unknown
  unsigned gpu_instance;
  unsigned compute_instance;
};

// Its functions return 0 on success.
struct Nvml {
  int (*find_device)(const char* bus_id, void** device);
  int (*list_processes)(void* device, unsigned* count, ProcessInfo* processes);
};

std::optional<Nvml> load_nvml() {
  const auto symbol = [](const char* name) { return os::load_symbol("libnvidia-ml.so.1", name); };
  try {
    if (reinterpret_cast<int (*)()>(symbol("nvmlInit_v2"))() != 0) return std::nullopt;
    return Nvml{reinterpret_cast<decltype(Nvml::find_device)>(symbol("nvmlDeviceGetHandleByPciBusId_v2")),
                reinterpret_cast<decltype(Nvml::list_processes)>(symbol("nvmlDeviceGetComputeRunningProcesses_v3"))};
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

std::optional<size_t> reported_process_bytes(int index) {
  static const std::optional<Nvml> nvml = load_nvml();
  std::array<char, 32> bus_id{};
  check(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), index), "identifying the GPU");
  void* device = nullptr;
  if (!nvml || nvml->find_device(bus_id.data(), &device) != 0) return std::nullopt;

  unsigned count = 256;
  std::vector<ProcessInfo> processes(count);
  if (nvml->list_processes(device, &count, processes.data()) != 0) return std::nullopt;
  processes.resize(count);
  for (const ProcessInfo& process : processes) {
    // This process has a context, so a lone entry is ours whatever its id.
    const bool ours = count == 1 || process.pid == static_cast<unsigned>(os::process_id());
    if (ours && process.used_bytes != ULLONG_MAX) return process.used_bytes;
  }
  return std::nullopt;
}

}  // namespace ferrule::cuda
