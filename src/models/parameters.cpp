#include "models/parameters.h"

namespace ferrule {

int64_t Parameter::joined_size() const {
  int64_t size = 0;
  for (const Slice& slice : slices) size += slice.size;
  return size;
}

std::vector<NamedTensor> named_slices(const Parameter& parameter, const Tensor& storage) {
  std::vector<NamedTensor> named;
  int64_t first = 0;
  for (const auto& [name, size, format] : parameter.slices) {
    const int64_t count = size * parameter.width;
    named.push_back({name, parameter.is_vector() ? std::vector{size} : std::vector{size, parameter.width},
                     parameter.role,
                     storage ? storage.reshaped(1, storage.count()).col_range(first, count) : Tensor{}});
    first += count;
  }
  return named;
}

}  // namespace ferrule
