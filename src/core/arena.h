#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "core/tensor.h"

namespace ferrule {

// A named stack of device memory. Until it is given memory it only counts, which is how jobs are planned.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(std::string name);

  // Ends counting: empties the arena and serves from `memory`.
  void assign(std::span<std::byte> memory);
  std::span<std::byte> memory() const { return memory_; }

  // Throws MemoryError past the assigned memory.
  Tensor take(DType dtype, int64_t rows, int64_t cols);

  size_t mark() const { return used_; }
  void release_to(size_t mark) { used_ = mark; }
  size_t peak() const { return peak_; }
  const std::string& name() const { return name_; }

 private:
  std::string name_;
  std::span<std::byte> memory_;
  bool counting_ = true;
  size_t used_ = 0;
  size_t peak_ = 0;
};

}  // namespace ferrule
