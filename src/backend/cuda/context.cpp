#include "backend/cuda/context.h"

#include <algorithm>

namespace ferrule::cuda {

bool overlap(const Tensor& first, const Tensor& second) {
  const auto end = [](const Tensor& tensor) { return tensor.address(tensor.rows - 1, tensor.cols); };
  return first && second && first.data < end(second) && second.data < end(first);
}

int64_t Context::writers_of(const Tensor& tensor) const {
  return std::ranges::count_if(outputs, [&](const Tensor& output) { return overlap(output, tensor); });
}

bool Context::is_postponed_operand(const Tensor& tensor) const {
  return std::ranges::any_of(postponed, [&](const ThinProduct& product) {
    return overlap(product.wide, tensor) || overlap(product.thin, tensor) || overlap(product.matrix, tensor);
  });
}

}  // namespace ferrule::cuda
