#pragma once

#include <memory>
#include <span>
#include <string>

#include "core/tensor.h"

namespace ferrule {

// A Device is also this if it can be linked with others.
class LinkableGpu {
 public:
  virtual ~LinkableGpu() = default;
  // Equal for all processes that use this GPU, and for no others.
  virtual std::string uuid() const = 0;
  virtual int index() const = 0;
  virtual void* stream() const = 0;
};

// Carries contiguous tensors between the GPUs of several processes. No call waits for another process. Work starts
// after the GPU's earlier work, and runs beside its later work. Destroying the link gives up what is unfinished.
class GpuLink {
 public:
  struct State {
    bool takes_work = false;  // only then may the next be started
    size_t unfinished = 0;
  };
  struct Transfer {
    int peer = 0;
    std::span<const Tensor> tensors;
  };

  virtual ~GpuLink() = default;

  // Throws Error if any work has failed.
  virtual State poll() = 0;
  // All members start these in the same order. Both work in place, on float32.
  virtual void sum(const Tensor& values) = 0;
  virtual void copy_from_first(const Tensor& values) = 0;
  virtual void transfer(const Transfer& sent, const Transfer& received) = 0;
};

// What the NCCL module exports.
class GpuLinkLibrary {
 public:
  virtual ~GpuLinkLibrary() = default;
  virtual std::string version() const = 0;
  // One member makes it, and all open their links with it.
  virtual std::string make_key() const = 0;
  virtual std::unique_ptr<GpuLink> open(const LinkableGpu& gpu, const std::string& key, int member,
                                        int members) const = 0;
};
using GetGpuLinkLibrary = const GpuLinkLibrary*();
constexpr const char* kGpuLinkSymbol = "ferrule_gpu_link_library";

// Throws InputError if the build or the machine has no NCCL.
const GpuLinkLibrary& gpu_link_library();

}  // namespace ferrule
