#include "core/dtype.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/error.h"

namespace ferrule {
namespace {

float from_bf16(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
  return static_cast<uint16_t>((is_nan ? bits | 0x400000 : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

float from_f16(uint16_t bits) { return static_cast<float>(std::bit_cast<_Float16>(bits)); }
uint16_t to_f16(float value) { return std::bit_cast<uint16_t>(static_cast<_Float16>(value)); }

// Whole blocks through aligned arrays, so that the loops vectorize.
constexpr size_t kBlock = 256;
using Floats = std::array<float, kBlock>;
using Halves = std::array<uint16_t, kBlock>;

void widen(const std::byte* source, DType from, size_t count, Floats& floats) {
  if (from == DType::F32) {
    std::memcpy(floats.data(), source, count * sizeof(float));
    return;
  }
  Halves halves{};
  std::memcpy(halves.data(), source, count * sizeof(uint16_t));
  if (from == DType::BF16) {
    for (size_t i = 0; i < kBlock; ++i) floats[i] = from_bf16(halves[i]);
  } else {
    for (size_t i = 0; i < count; ++i) floats[i] = from_f16(halves[i]);
  }
}

void narrow(const Floats& floats, size_t count, std::byte* target, DType to) {
  if (to == DType::F32) {
    std::memcpy(target, floats.data(), count * sizeof(float));
    return;
  }
  Halves halves{};
  if (to == DType::BF16) {
    for (size_t i = 0; i < kBlock; ++i) halves[i] = to_bf16(floats[i]);
  } else {
    for (size_t i = 0; i < count; ++i) halves[i] = to_f16(floats[i]);
  }
  std::memcpy(target, halves.data(), count * sizeof(uint16_t));
}

}  // namespace

std::string_view name_of(DType dtype) {
  constexpr std::array<std::string_view, 6> kNames = {"float32", "bfloat16", "float16", "int32", "uint8", "uint32"};
  return kNames.at(static_cast<size_t>(dtype));
}

DType parse_float_dtype(std::string_view name) {
  for (const DType dtype : {DType::F32, DType::BF16, DType::F16}) {
    if (name == name_of(dtype)) return dtype;
  }
  throw InputError("dtype '{}' is not supported; use float32, bfloat16 or float16", name);
}

void convert_floats(const void* source, DType from, void* target, DType to, size_t count) {
  if (count == 0) return;
  if (from == to) {
    std::memcpy(target, source, count * size_of(from));
    return;
  }
  if (from > DType::F16 || to > DType::F16) throw Error("cannot convert {} to {}", name_of(from), name_of(to));
  Floats floats{};
  for (size_t done = 0; done < count; done += kBlock) {
    const size_t block = std::min(kBlock, count - done);
    widen(static_cast<const std::byte*>(source) + done * size_of(from), from, block, floats);
    narrow(floats, block, static_cast<std::byte*>(target) + done * size_of(to), to);
  }
}

}  // namespace ferrule
