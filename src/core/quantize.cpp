#include "core/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <vector>

#include "core/error.h"

namespace ferrule {
namespace {

using enum Quantization;

constexpr int kLargestGroup = 128;
using GroupCodes = std::array<uint8_t, kLargestGroup>;

// Those that come in one width and one group.
constexpr std::array<WeightFormat, 3> kFixedFormats = {
    {{MxFp4, DType::U8, 4, 32}, {MxFp8, DType::U8, 8, 32}, {NvFp4, DType::U8, 4, 16}}};

// To nearest, ties to even, for magnitudes below 2^22; unlike nearbyint it needs no call on baseline x86.
float rounded(float value) { return value + 0x1.8p23F - 0x1.8p23F; }

// The code of a small float with that many mantissa bits and that exponent bias: nearest, ties to even, saturating.
template <int MantissaBits, int Bias, int SignBit>
uint8_t small_float_code(float value, float largest) {
  constexpr int kDropped = 23 - MantissaBits;
  constexpr float kSmallestNormal = std::bit_cast<float>(uint32_t{128 - Bias} << 23);
  const float magnitude = std::min(std::abs(value), largest);
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  const uint32_t normal =
      ((bits + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1)) >> kDropped) - ((127 - Bias) << MantissaBits);
  const auto subnormal =
      static_cast<uint32_t>(static_cast<int32_t>(rounded(magnitude * ((1 << MantissaBits) / kSmallestNormal))));
  return static_cast<uint8_t>((magnitude < kSmallestNormal ? subnormal : normal) |
                              (std::bit_cast<uint32_t>(value) >> 31 << SignBit));
}

uint8_t e2m1_code(float value) { return small_float_code<1, 1, 3>(value, 6); }
uint8_t e4m3_code(float value) { return small_float_code<3, 7, 7>(value, 448); }

// Rounded up, so that a group's largest value is not clipped.
uint8_t e8m0_code(float value) {
  return static_cast<uint8_t>(std::min((std::bit_cast<uint32_t>(value) + 0x7FFFFF) >> 23, 254U));
}

uint8_t nf4_code(float value) {
  uint8_t code = 0;
  for (uint32_t i = 0; i < 15; ++i) code += value > (nf4_value(i) + nf4_value(i + 1)) / 2 ? 1 : 0;
  return code;
}

struct GroupScale {
  float scale = 0;  // as it is stored: a byte's code, if scales are bytes
  float bias = 0;
};

// MLX's recipe: the value farthest from zero is exact, and so is zero where the range holds it.
GroupScale encode_affine(const float* values, int count, int bits, GroupCodes& codes) {
  float lowest = values[0];
  float highest = values[0];
#pragma omp simd reduction(min : lowest) reduction(max : highest)
  for (int i = 0; i < count; ++i) {
    lowest = std::min(lowest, values[i]);
    highest = std::max(highest, values[i]);
  }
  const auto top = static_cast<float>((1 << bits) - 1);
  const bool from_lowest = std::abs(lowest) > std::abs(highest);
  const float edge = from_lowest ? lowest : highest;
  GroupScale group{std::max((highest - lowest) / top, 1e-7F) * (from_lowest ? 1.0F : -1.0F)};
  if (const float steps = std::nearbyint(edge / group.scale); steps != 0) group = {edge / steps, edge};
  const auto [scale, bias] = group;
  for (int i = 0; i < count; ++i) {
    codes[i] =
        static_cast<uint8_t>(static_cast<int32_t>(rounded(std::min(std::max((values[i] - bias) / scale, 0.0F), top))));
  }
  return group;
}

GroupScale encode_scaled(const float* values, int count, Quantization mode, GroupCodes& codes) {
  float largest = 0;
#pragma omp simd reduction(max : largest)
  for (int i = 0; i < count; ++i) largest = std::max(largest, std::abs(values[i]));
  const bool wide = mode == MxFp8 || mode == BlockFp8;
  float scale = largest / (mode == Nf4 ? 1.0F : wide ? 448.0F : 6.0F);
  GroupScale group{scale};
  if (mode == MxFp4 || mode == MxFp8 || mode == NvFp4) {
    const uint8_t code = mode == NvFp4 ? e4m3_code(scale) : e8m0_code(scale);
    group.scale = code;
    scale = byte_scale_value(mode, code);
  }
  const float divisor = scale > 0 ? scale : 1;
  if (mode == Nf4) {
    for (int i = 0; i < count; ++i) codes[i] = nf4_code(values[i] / divisor);
  } else if (wide) {
    for (int i = 0; i < count; ++i) codes[i] = e4m3_code(values[i] / divisor);
  } else {
    for (int i = 0; i < count; ++i) codes[i] = e2m1_code(values[i] / divisor);
  }
  return group;
}

void pack(const GroupCodes& codes, int count, int bits, uint8_t* target) {
  if (bits == 8) {
    std::memcpy(target, codes.data(), count);
    return;
  }
  // Eight codes fill whole bytes at any width.
  for (int first = 0; first < count; first += 8) {
    uint64_t word = 0;
    for (int i = 0; i < 8; ++i) word |= uint64_t{codes[first + i]} << (i * bits);
    for (int i = 0; i < bits; ++i) *target++ = static_cast<uint8_t>(word >> (8 * i));
  }
}

bool all_within(float limit, const float* values, int64_t count) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::bit_cast<uint32_t>(values[i]) & 0x7FFFFFFF);
  return largest <= std::bit_cast<uint32_t>(limit);
}

}  // namespace

std::optional<WeightFormat> mlx_weight_format(std::string_view mode, int64_t bits, int64_t group, DType float_type) {
  if (mode == "affine" && bits >= 2 && bits <= 8 && bits != 7 && (group == 32 || group == 64 || group == 128)) {
    return WeightFormat{Affine, float_type, static_cast<int>(bits), static_cast<int>(group)};
  }
  for (const WeightFormat& format : kFixedFormats) {
    if (mode == name_of(format.mode) && bits == format.bits && group == format.group) return format;
  }
  return std::nullopt;
}

WeightFormat parse_weight_format(std::string_view name, DType float_type) {
  std::vector<WeightFormat> known(kFixedFormats.begin(), kFixedFormats.end());
  for (const int group : {32, 64, 128}) {
    for (const int bits : {2, 3, 4, 5, 6, 8}) known.push_back({Affine, float_type, bits, group});
    for (const Quantization mode : {Nf4, Fp4}) known.push_back({mode, DType::F32, 4, group});
  }
  for (const WeightFormat& format : known) {
    if (name == name_of(format) || (format.group == 64 && name == name_of(format) + "-g64")) return format;
  }
  throw InputError(
      "'{}' is no known quantization; use affine2, 3, 4, 5, 6 or 8, nf4 or fp4 (add -g32 or -g128 for "
      "other groups than 64), mxfp4, mxfp8 or nvfp4",
      name);
}

std::string_view name_of(Quantization mode) {
  constexpr std::array<std::string_view, 8> kNames = {"none", "affine", "mxfp4", "mxfp8", "nvfp4", "fp8", "nf4", "fp4"};
  return kNames.at(static_cast<size_t>(mode));
}

std::string name_of(const WeightFormat& format) {
  if (!format.quantized()) return std::string(name_of(format.dtype));
  const bool any_group = format.mode == Affine || format.mode == Nf4 || format.mode == Fp4;
  return format_text("{}{}{}", name_of(format.mode), format.mode == Affine ? std::to_string(format.bits) : "",
                     any_group && format.group != 64 ? format_text("-g{}", format.group) : "");
}

bool can_hold(const WeightFormat& format, int64_t cols) {
  return !format.quantized() || format.mode == BlockFp8 || cols % format.group == 0;
}

size_t row_bytes(const WeightFormat& format, int64_t cols) {
  size_t bytes = 0;
  lay_out(format, 1, cols, [&](DType dtype, int64_t, int64_t length) {
    bytes += static_cast<size_t>(length) * size_of(dtype);
    return Tensor{};
  });
  return bytes;
}

void decode_rows(const WeightMatrix& matrix, float* values) {
  const WeightFormat& format = matrix.format;
  std::array<float, 256> elements{};
  for (uint32_t code = 0; format.quantized() && code < (1U << format.bits); ++code)
    elements[code] = element_value(format.mode, code);
  std::vector<float> scales(static_cast<size_t>(matrix.scales.cols));
  std::vector<float> biases(scales.size());

  for (int64_t row = 0; row < matrix.rows(); ++row, values += matrix.cols) {
    if (!format.quantized()) {
      convert_floats(matrix.codes.address(row), format.dtype, values, DType::F32, matrix.cols);
      continue;
    }
    if (format.dtype == DType::U8) {
      for (size_t i = 0; i < scales.size(); ++i)
        scales[i] = byte_scale_value(format.mode, matrix.scales.as<uint8_t>(row)[i]);
    } else {
      convert_floats(matrix.scales.address(row), format.dtype, scales.data(), DType::F32, scales.size());
    }
    if (matrix.biases)
      convert_floats(matrix.biases.address(row), format.dtype, biases.data(), DType::F32, biases.size());
    const uint8_t* codes = matrix.codes.as<uint8_t>(row);
    for (int64_t group = 0; group < std::ssize(scales); ++group) {
      for (int64_t col = group * format.group; col < std::min(matrix.cols, (group + 1) * format.group); ++col) {
        values[col] = elements[code_at(codes, format.bits, col)] * scales[group] + biases[group];
      }
    }
  }
}

void encode_rows(const float* values, const WeightMatrix& matrix) {
  const WeightFormat& format = matrix.format;
  // A group's range must not overflow, nor its scale and bias in their type.
  const float limit = format.dtype == DType::F16 ? 65504 : 0x1p126F;
  if (format.quantized() && !all_within(limit, values, matrix.rows() * matrix.cols)) {
    throw InputError("it holds NaN, infinity or a value past {:g}, so it cannot be quantized", limit);
  }
  std::vector<float> scales(static_cast<size_t>(matrix.scales.cols));
  std::vector<float> biases(scales.size());
  GroupCodes codes{};

  for (int64_t row = 0; row < matrix.rows(); ++row, values += matrix.cols) {
    if (!format.quantized()) {
      convert_floats(values, DType::F32, matrix.codes.address(row), format.dtype, matrix.cols);
      continue;
    }
    for (int64_t group = 0; group < std::ssize(scales); ++group) {
      const int64_t first = group * format.group;
      const auto count = static_cast<int>(std::min<int64_t>(format.group, matrix.cols - first));
      const GroupScale encoded = format.mode == Affine ? encode_affine(values + first, count, format.bits, codes)
                                                       : encode_scaled(values + first, count, format.mode, codes);
      scales[group] = encoded.scale;
      biases[group] = encoded.bias;
      pack(codes, count, format.bits, matrix.codes.as<uint8_t>(row) + first * format.bits / 8);
    }
    if (format.dtype == DType::U8) {
      std::ranges::transform(scales, matrix.scales.as<uint8_t>(row),
                             [](float code) { return static_cast<uint8_t>(code); });
    } else {
      convert_floats(scales.data(), DType::F32, matrix.scales.address(row), format.dtype, scales.size());
    }
    if (matrix.biases)
      convert_floats(biases.data(), DType::F32, matrix.biases.address(row), format.dtype, biases.size());
  }
}

}  // namespace ferrule
