#pragma once

#include <string_view>

#include "core/error.h"
#include "core/tensor.h"

namespace ferrule::ops {

// Kernels trust their arguments, so ops check them. A failure is a fault in a model's definition.
inline void check_shape(std::string_view what, const Tensor& tensor, DType dtype, int64_t rows, int64_t cols) {
  if (tensor && tensor.dtype == dtype && tensor.rows == rows && tensor.cols == cols) return;
  throw Error("{} is {} {} x {}, but must be {} {} x {}", what, name_of(tensor.dtype), tensor.rows, tensor.cols,
              name_of(dtype), rows, cols);
}

}  // namespace ferrule::ops
