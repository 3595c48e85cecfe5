#pragma once

#include <map>

#include "backend/mlx/arrays.h"

namespace ferrule::mlx {

// The device's arenas. Each is one buffer of MLX's allocator, which the GPU and the host both address.
class Buffers {
 public:
  static constexpr size_t kAlignment = 256;

  // Holds anything. Null if the system refuses.
  std::byte* allocate(size_t bytes);
  void release(std::byte* memory);

  // An array that reads the tensor's memory when it is used, without a copy. Unless the tensor is contiguous, the first
  // dimensions of the shape make up its rows, and the others its columns.
  array view(const Tensor& tensor, const mx::Shape& shape) const;
  array view(const Tensor& tensor) const { return view(tensor, dims(tensor.rows, tensor.cols)); }
  array transposed_view(const Tensor& tensor) const;

 private:
  struct Buffer {
    mx::allocator::Data data;
    const std::byte* base;  // before alignment
    const std::byte* end;
  };

  array strided_view(const Tensor& tensor, const mx::Shape& shape, const mx::Strides& strides) const;

  std::map<const std::byte*, Buffer> by_address_;
};

}  // namespace ferrule::mlx
