#include "nn/parameters.h"

namespace ferrule {

int64_t Parameter::joined_size() const {
  int64_t size = 0;
  for (const Slice& slice : slices) size += slice.size;
  return size;
}

std::vector<int64_t> Parameter::shape_of(const Slice& slice) const {
  if (is_vector()) return stack.empty() ? std::vector{slice.size} : std::vector{stack[0], slice.size / stack[0]};
  std::vector<int64_t> shape = stack;
  int64_t rows = slice.size;
  for (const int64_t count : stack) rows /= count;
  shape.insert(shape.end(), {rows, width});
  return shape;
}

std::vector<NamedTensor> named_slices(const Parameter& parameter, const Tensor& storage) {
  std::vector<NamedTensor> named;
  int64_t first = 0;
  for (const Parameter::Slice& slice : parameter.slices) {
    const int64_t count = slice.size * parameter.width;
    named.push_back({slice.name, parameter.shape_of(slice), parameter.role,
                     storage ? storage.reshaped(1, storage.count()).col_range(first, count) : Tensor{}});
    first += count;
  }
  return named;
}

}  // namespace ferrule
