#include "checkpoint/value_checks.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "core/error.h"

namespace ferrule {
namespace {

// By their bits, which puts NaN above infinity and vectorizes.
float finite_peak(std::span<const float> values, std::string_view tensor) {
  int32_t bits = 0;
  for (const float value : values) bits = std::max(bits, std::bit_cast<int32_t>(value) & INT32_MAX);
  const auto peak = std::bit_cast<float>(bits);
  if (!std::isfinite(peak)) {
    throw InputError("the tensor {} holds NaN or infinity; use a checkpoint that is not damaged or diverged", tensor);
  }
  return peak;
}

}  // namespace

void require_finite(std::span<const float> values, std::string_view tensor) { finite_peak(values, tensor); }

void require_float16_range(std::span<const float> values, std::string_view tensor) {
  if (const float peak = finite_peak(values, tensor); peak >= 65520) {
    throw InputError("the tensor {} has values up to {}, which float16 cannot hold; use --dtype bfloat16", tensor,
                     peak);
  }
}

}  // namespace ferrule
