#include "nn/parameters.h"

#include <utility>

namespace ferrule {

int64_t Parameter::joined_size() const {
  int64_t size = 0;
  for (const Slice& slice : slices) size += slice.size;
  return size;
}

std::vector<int64_t> Parameter::shape_of(const Slice& slice) const {
  std::vector<int64_t> shape = stack;
  int64_t rest = slice.size;
  for (const int64_t count : stack) rest /= count;
  shape.push_back(rest);
  if (!is_vector()) shape.push_back(width);
  return shape;
}

std::vector<int64_t> Parameter::mlx_shape_of(const Slice& slice) const {
  std::vector<int64_t> shape = shape_of(slice);
  if (role == Role::Convolution) std::swap(shape[1], shape[2]);
  return shape;
}

std::vector<NamedTensor> named_slices(const Parameter& parameter, const Tensor& storage) {
  std::vector<NamedTensor> named;
  int64_t first = 0;
  for (const Parameter::Slice& slice : parameter.slices) {
    const int64_t count = slice.size * parameter.width;
    named.push_back({slice.name, parameter.shape_of(slice), parameter.role,
                     storage ? storage.reshaped(1, storage.count()).col_range(first, count) : Tensor{}, &parameter,
                     &slice});
    first += count;
  }
  return named;
}

}  // namespace ferrule
