#pragma once

#include <array>
#include <filesystem>

#include "data/dataset.h"

namespace ferrule {

struct SplitOptions {
  std::filesystem::path output;
  // Below 1 a share of the records, and else their number.
  double valid = 0.1;
  double test = 0;
  uint64_t seed = 42;
  bool overwrite = false;
};
// Deals the records out at random to a folder in mlx-lm's layout, where they keep their order. Returns each file's
// count. It deletes nothing, and refuses a folder where another file would pass for a part of this split.
std::array<size_t, 3> split_dataset(const DataSource& source, const DataOptions& data, const SplitOptions& options);

}  // namespace ferrule
