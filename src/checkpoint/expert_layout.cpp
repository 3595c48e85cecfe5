#include "checkpoint/expert_layout.h"

#include <algorithm>
#include <cstring>

namespace ferrule {
namespace {

template <size_t kSize>
void copy_strided(const std::byte* source, int64_t count, std::byte* target, int64_t step) {
  for (int64_t i = 0; i < count; ++i) std::memcpy(target + i * step * kSize, source + i * kSize, kSize);
}

}  // namespace

std::vector<int64_t> ExpertLayout::fused_shape() const {
  if (is_bias) return {experts, parts * outputs};
  if (transposed) return {experts, inputs, parts * outputs};
  return {experts, parts * outputs, inputs};
}

int64_t ExpertLayout::fused_row(int64_t row) const {
  return interleaved ? row * parts + part : (row / outputs * parts + part) * outputs + row % outputs;
}

void ExpertLayout::scatter(int64_t first_row, std::span<const std::byte> rows, size_t element_size, int64_t first,
                           std::span<std::byte> window) const {
  const auto size = static_cast<int64_t>(element_size);
  const int64_t window_elements = std::ssize(window) / size;
  const int64_t width = parts * outputs;
  const int64_t step = transposed ? width : 1;  // between the places of a row's elements
  for (int64_t row = 0; row < std::ssize(rows) / size / inputs; ++row) {
    const int64_t own = fused_row(first_row + row);
    const int64_t start = (transposed ? own / width * width * inputs + own % width : own * inputs) - first;
    const auto elements_before = [&](int64_t place) {
      return std::clamp<int64_t>((place - start + step - 1) / step, 0, inputs);
    };
    const int64_t skipped = elements_before(0);
    const int64_t count = elements_before(window_elements) - skipped;
    if (count == 0) continue;
    const std::byte* source = &rows[(row * inputs + skipped) * size];
    std::byte* target = &window[(start + skipped * step) * size];
    if (step == 1) {
      std::memcpy(target, source, count * element_size);
    } else {
      (size == 2 ? copy_strided<2> : copy_strided<4>)(source, count, target, step);
    }
  }
}

}  // namespace ferrule
