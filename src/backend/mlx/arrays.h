#pragma once

#include <mlx/ops.h>

#include <vector>

#include "core/tensor.h"

// Small conveniences over MLX's arrays.
namespace ferrule::mlx {

namespace mx = ::mlx::core;
using mx::array;
using Arrays = std::vector<array>;

inline mx::Dtype type_of(DType dtype) {
  constexpr mx::Dtype kTypes[] = {mx::float32, mx::bfloat16, mx::float16, mx::int32, mx::uint8, mx::uint32};
  return kTypes[static_cast<size_t>(dtype)];
}

// MLX's dimensions are int32. Kernels cut longer rows into pieces first.
template <class... Sizes>
mx::Shape dims(Sizes... sizes) {
  return mx::Shape{static_cast<int>(sizes)...};
}

inline array wide(const array& values) { return mx::astype(values, mx::float32); }

// `count` entries along one axis, without a copy.
inline array part(const array& values, int axis, int64_t first, int64_t count) {
  if (count == values.shape(axis)) return values;
  mx::Shape start(values.ndim(), 0);
  mx::Shape stop = values.shape();
  start[axis] = static_cast<int>(first);
  stop[axis] = static_cast<int>(first + count);
  return mx::slice(values, std::move(start), std::move(stop));
}

// An array with memory of its own and the same bits. mx::copy() would share the memory.
inline array duplicate(const array& values) { return mx::where(array(true), values, values); }

inline array int_array(const std::vector<int32_t>& values) { return array(values.data(), dims(values.size())); }

}  // namespace ferrule::mlx
