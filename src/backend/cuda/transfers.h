#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

#include "backend/cuda/handles.h"

namespace ferrule::cuda {

// Copies between pageable host memory and the GPU, in a stream's order, through a ring of pinned memory.
class Transfers {
 public:
  explicit Transfers(cudaStream_t stream);

  // Waits for the GPU only when the ring is full.
  void upload(std::byte* target, const std::byte* source, size_t bytes);
  void download(std::byte* target, const std::byte* source, size_t bytes);

 private:
  static constexpr size_t kSegments = 4;
  static constexpr size_t kSegmentBytes = size_t{2} << 20;

  // Pinned memory that no pending copy uses. At most kSegmentBytes.
  std::byte* take(size_t bytes);

  cudaStream_t stream_;
  Owned<std::byte*, cudaFreeHost> ring_;
  std::array<Event, kSegments> drained_;
  size_t segment_ = 0;
  size_t used_ = 0;
};

}  // namespace ferrule::cuda
