#pragma once

#include <span>
#include <string_view>

// Values that a conversion would spoil without a sign. Both throw InputError that names the tensor.
namespace ferrule {

void require_finite(std::span<const float> values, std::string_view tensor);
// Also refuses NaN.
void require_float16_range(std::span<const float> values, std::string_view tensor);

}  // namespace ferrule
