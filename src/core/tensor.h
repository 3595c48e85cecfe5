#pragma once

#include <cstddef>
#include <cstdint>

#include "core/dtype.h"

namespace ferrule {

template <class T>
constexpr T ceil_div(T value, T step) {
  return (value + step - 1) / step;
}

template <class T>
constexpr T round_up(T value, T step) {
  return ceil_div(value, step) * step;
}

// A view of a row-major matrix; a vector is one row. It owns nothing, and only the device that
// allocated `data` may look behind it. The default view stands for "absent".
struct Tensor {
  std::byte* data = nullptr;
  DType dtype = DType::F32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // elements from one row to the next

  explicit operator bool() const { return data != nullptr; }
  bool operator==(const Tensor&) const = default;

  int64_t count() const { return rows * cols; }
  size_t bytes() const { return static_cast<size_t>(count()) * size_of(dtype); }
  bool contiguous() const { return rows <= 1 || stride == cols; }

  std::byte* address(int64_t row, int64_t col = 0) const {
    return data + (row * stride + col) * static_cast<int64_t>(size_of(dtype));
  }
  template <class T>
  T* as(int64_t row = 0) const {
    return reinterpret_cast<T*>(address(row));
  }

  Tensor row_range(int64_t first, int64_t length) const { return {address(first), dtype, length, cols, stride}; }
  Tensor col_range(int64_t first, int64_t length) const { return {address(0, first), dtype, rows, length, stride}; }
  // Of a contiguous view.
  Tensor reshaped(int64_t new_rows, int64_t new_cols) const { return {data, dtype, new_rows, new_cols, new_cols}; }
};

}  // namespace ferrule
