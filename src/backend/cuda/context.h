#pragma once

#include <cuda_runtime_api.h>

#include <span>
#include <vector>

#include "backend/cuda/handles.h"
#include "backend/cuda/matmul/thin_products.h"
#include "backend/kernel.h"

namespace ferrule::cuda {

class Blas;

struct Gpu {
  int multiprocessors = 0;
  // The kernels in use were compiled for sm_90 or later, so they can start while their predecessor runs.
  bool overlaps_launches = false;
  bool hopper = false;  // the kernels in hopper/ may run
};

// What the launches of one list of calls share.
struct Context {
  Gpu gpu;
  cudaStream_t stream = nullptr;
  Blas* blas = nullptr;
  std::span<std::byte> scratch;
  std::vector<Tensor> outputs;         // of the whole list
  bool launched = false;               // the first launch waits for all earlier work, which is_constant() relies on
  std::vector<ThinProduct> postponed;  // gradients of adapters, not yet on the stream
  size_t fused_backward_count = 0;

  // No call of the list writes it, so a kernel may read it before its predecessor is done.
  bool is_constant(const Tensor& tensor) const { return writers_of(tensor) == 0; }
  int64_t writers_of(const Tensor& tensor) const;
  bool is_postponed_operand(const Tensor& tensor) const;
};

// Whether the address ranges meet, gaps between rows included. An absent tensor meets nothing.
bool overlap(const Tensor& first, const Tensor& second);

// Kernels move this many elements at once where they can.
constexpr int kPack = 8;

// Whether every row of each tensor that is present consists of whole, aligned packs.
template <class... Tensors>
bool packed(const Tensors&... tensors) {
  const auto is_packed = [](const Tensor& tensor) {
    return reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 && tensor.cols % kPack == 0 &&
           (tensor.rows <= 1 || tensor.stride % kPack == 0);
  };
  return (is_packed(tensors) && ...);
}

inline bool is_half(DType dtype) { return size_of(dtype) == 2; }

}  // namespace ferrule::cuda
