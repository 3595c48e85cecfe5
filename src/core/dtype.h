#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ferrule {

enum class DType : uint8_t { F32, BF16, F16, I32, U8, U32 };

constexpr size_t size_of(DType dtype) {
  if (dtype == DType::U8) return 1;
  return dtype == DType::BF16 || dtype == DType::F16 ? 2 : 4;
}

// "float32", "bfloat16", "float16", "int32" and so on.
std::string_view name_of(DType dtype);
// The float type of that name; throws InputError for any other.
DType parse_float_dtype(std::string_view name);

// Converts host memory between float types, rounding to nearest even. Neither side need be aligned.
void convert_floats(const void* source, DType from, void* target, DType to, size_t count);

}  // namespace ferrule
