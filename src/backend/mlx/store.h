#pragma once

#include <optional>

#include "backend/mlx/buffers.h"
#include "backend/mlx/own_kernel.h"

namespace ferrule::mlx {

// target[target_rows[i]] = source[source_rows[i]], bit for bit. An absent list stands for 0, 1, 2 and so on.
struct RowCopy {
  array source;  // two dimensions with any strides; its elements have the size of the target's
  Tensor target;
  std::optional<array> target_rows;  // int32, one dimension
  std::optional<array> source_rows;
};

// The copies take effect in order. MLX's own slice_update would copy the whole arena first.
OwnKernel store_kernel(const std::vector<RowCopy>& copies, const Buffers& buffers);

}  // namespace ferrule::mlx
