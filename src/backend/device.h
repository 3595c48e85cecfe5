#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "backend/kernel.h"

namespace ferrule {

// The memory pool of the host's RAM.
inline constexpr std::string_view kHostPool = "cpu";

// What a back end states about one of its devices. Code above the back ends asks these traits, and never a name.
struct DeviceInfo {
  std::string name;               // "cpu" or "cuda:0"
  std::string description;        // the hardware, and the instruction sets and libraries in use
  std::string memory_pool;        // the budget that it draws from: kHostPool, or its own name
  bool host_addressable = false;  // the host may read and write its tensors directly
  bool accelerator = false;       // it works behind the host's back, and needs large batches to be busy
  bool captures = false;          // capture() works
  int64_t token_bucket = 1;       // token counts are rounded up to this, to bound the shapes that it sees
  size_t total_bytes = 0;
  size_t reserve_bytes = 0;  // what libraries and compiled code will add to used_bytes() as kernels run
  size_t bytes_per_captured_kernel = 0;
  size_t largest_allocation = 0;  // in bytes; 0 for no limit

  bool uses_host_pool() const { return memory_pool == kHostPool; }
  // The name without its index.
  std::string backend() const { return name.substr(0, name.find(':')); }
};

// Zeroed device memory, aligned to 256 bytes. It must not outlive its device.
using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// A list of kernels with fixed arguments, replayed as one launch. It must not outlive its device.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void launch() = 0;
};

// Work takes effect in the order of the calls, perhaps after they return. One thread talks to a device.
class Device {
 public:
  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;
  // What allocate() could still give.
  virtual size_t available_bytes() const = 0;
  // This process's use as seen from outside: its resident memory, or its share of the GPU with the context.
  virtual size_t used_bytes() const = 0;
  // Throws MemoryError.
  virtual DeviceMemory allocate(size_t bytes) = 0;
  // For memory that the caller fills whole, and next.
  virtual DeviceMemory allocate_to_fill(size_t bytes) { return allocate(bytes); }
  // Host memory that kernel::MoveRows can reach too. The host sees what kernels wrote after download() or
  // synchronize().
  virtual DeviceMemory allocate_shared(size_t bytes) { return allocate(bytes); }

  // Copies between a contiguous tensor and host memory of the same type. Both are done with the host's
  // memory when they return, so download() waits for all earlier work.
  virtual void upload(const Tensor& target, const void* source) = 0;
  virtual void download(void* target, const Tensor& source) = 0;

  // The scratch memory that the call needs. It reads no tensor, and never grows as sizes shrink, so
  // that the worst case of a job covers all its calls.
  virtual size_t scratch_bytes(const Kernel& call) const = 0;
  // What the device may hold for itself while the call runs, beyond scratch. It follows the same rules.
  virtual size_t temporary_bytes(const Kernel& /*call*/) const { return 0; }
  // Why the call would take an untuned kernel that is many times slower, in words for the user; or nothing.
  virtual std::string slow_path(const Kernel& /*call*/) const { return {}; }
  // Scratch is aligned to 256 bytes, large enough for each call, and holds anything.
  virtual void run(std::span<const Kernel> calls, std::span<std::byte> scratch) = 0;
  // Runs nothing, and changes no tensor. Throws CaptureError, after which run() still works.
  virtual std::unique_ptr<Graph> capture(std::span<const Kernel> calls, std::span<std::byte> scratch) = 0;
  virtual void synchronize() = 0;
};

}  // namespace ferrule
