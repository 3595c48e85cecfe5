#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/device.h"

// The registry of back ends. Code above it spells no accelerator's name.
namespace ferrule {

// Refuses a device that gives wrong results, by throwing InputError.
using FirstUseCheck = void (*)(Device& device);

// Opens a device by any name that full_device_name() takes, or throws InputError with the reason. "auto" takes the
// first accelerator that works, else the CPU, and says which and why. 0 threads means all usable cores.
// `check` is called for a GPU whose back end has not run on real hardware: a Mac's.
std::unique_ptr<Device> open_device(std::string_view name, int threads = 0, FirstUseCheck check = nullptr);

// Defined in cpu/.
std::unique_ptr<Device> open_cpu_device(int threads);

// Such as "cuda", in the order in which "auto" tries them. This build need not have their modules.
std::vector<std::string> accelerator_backends();

// Such as "cuda:1".
std::string device_name(std::string_view backend, int64_t index);

// The name that DeviceInfo gives, without opening the device. A back end alone stands for its device 0, and a number
// alone for that device of the first back end, as in PyTorch. Empty for "auto" and for unknown names.
std::optional<std::string> full_device_name(std::string_view name);

// For messages: "cpu, mlx, cuda or cuda:N".
std::string known_device_names();

// The back end NAME is the module libferrule_NAME.so, which exports ferrule_open_NAME_device with this type. That
// throws InputError where the device is absent or the build has no code for it.
using OpenAccelerator = Device*(int index);

// What the program lends to a back end that shares the host's memory. Its module cannot call the program's own code.
struct AcceleratorHost {
  std::unique_ptr<Device> cpu;  // for the kernels that it lacks
  void (*note_progress)() = nullptr;
  bool needs_gpu = false;  // it must not open without one
};
using OpenSharedMemoryAccelerator = Device*(int index, AcceleratorHost& host);

}  // namespace ferrule
