#pragma once

#include <filesystem>
#include <optional>

#include "core/os.h"
#include "ops/weight.h"

namespace ferrule {

// Holds offloaded weights that were quantized or made while loading, so that this is done only once.
// The file has no name, and so goes with the process however that ends.
class SpillFile {
 public:
  explicit SpillFile(const std::filesystem::path& folder);

  // Writes the matrix that `source` gives, and returns what reads it back.
  RowReader add(const WeightFormat& format, int64_t rows, int64_t cols, const RowReader& source, int threads);

 private:
  std::optional<os::File> writer_;
  std::optional<os::File> reader_;
  uint64_t size_ = 0;
};

}  // namespace ferrule
