#pragma once

#include <bit>
#include <cstdint>

#include "core/tensor.h"

// How a matrix of weights is stored, and what its codes mean. All of it is constexpr, so CUDA kernels share it.
namespace ferrule {

// A weight is element(code) * scale + bias, where `group` neighbours in a row share scale and bias.
enum class Quantization : uint8_t {
  None,
  Affine,    // codes of 2, 3, 4, 5, 6 or 8 bits stand for themselves; float scales, maybe negative, and biases
  MxFp4,     // E2M1 codes, E8M0 scales, groups of 32
  MxFp8,     // E4M3 codes, E8M0 scales, groups of 32
  NvFp4,     // E2M1 codes, E4M3 scales, groups of 16
  BlockFp8,  // E4M3 codes, float32 scales, groups of 128; only here may a row's last group be short
  Nf4,       // QLoRA's table of normal quantiles, float32 scales
  Fp4,       // E2M1 codes, float32 scales
};

struct WeightFormat {
  Quantization mode = Quantization::None;
  DType dtype = DType::F32;  // of the values, or if they are quantized of scales and biases: a float type or U8
  int bits = 0;
  int group = 0;  // 16, 32, 64 or 128

  constexpr bool quantized() const { return mode != Quantization::None; }
  constexpr bool has_biases() const { return mode == Quantization::Affine; }
  bool operator==(const WeightFormat&) const = default;
};

// A view of [rows, cols] weights in any format. The default view stands for "absent".
struct WeightMatrix {
  WeightFormat format;
  int64_t cols = 0;
  // The values themselves, or U8 [rows, cols * bits / 8]. As in MLX, a row is one little-endian stream of bits.
  Tensor codes;
  Tensor scales;  // [rows, groups], if quantized
  Tensor biases;  // the same, if affine

  explicit operator bool() const { return codes.data != nullptr; }
  bool operator==(const WeightMatrix&) const = default;

  constexpr int64_t rows() const { return codes.rows; }
  WeightMatrix row_range(int64_t first, int64_t length) const {
    const auto part = [&](const Tensor& plane) { return plane ? plane.row_range(first, length) : plane; };
    return {format, cols, part(codes), part(scales), part(biases)};
  }
};

inline WeightMatrix unquantized(const Tensor& values) { return {{.dtype = values.dtype}, values.cols, values}; }

// Lays a matrix out with take(dtype, rows, cols), once for each of its planes.
template <class Take>
WeightMatrix lay_out(const WeightFormat& format, int64_t rows, int64_t cols, Take take) {
  if (!format.quantized()) return unquantized(take(format.dtype, rows, cols));
  WeightMatrix matrix{format, cols, take(DType::U8, rows, cols * format.bits / 8)};
  const auto groups = ceil_div<int64_t>(cols, format.group);
  matrix.scales = take(format.dtype, rows, groups);
  if (format.has_biases()) matrix.biases = take(format.dtype, rows, groups);
  return matrix;
}

constexpr uint32_t code_at(const uint8_t* row, int bits, int64_t col) {
  const int64_t bit = col * bits;
  const auto shift = static_cast<uint32_t>(bit % 8);
  uint32_t word = row[bit / 8];
  if (shift + bits > 8) word |= uint32_t{row[bit / 8 + 1]} << 8;
  return (word >> shift) & ((1U << bits) - 1);
}

constexpr float e2m1_value(uint32_t code) {
  const uint32_t magnitude = code & 7;
  const float value =
      magnitude < 2 ? 0.5F * static_cast<float>(magnitude) : std::bit_cast<float>((magnitude + 252) << 22);
  return (code & 8) != 0 ? -value : value;
}

constexpr float e4m3_value(uint32_t code) {
  const uint32_t magnitude = code & 127;
  if (magnitude == 127) return std::bit_cast<float>(0x7FC00000U);
  const float value =
      magnitude < 8 ? 0x1p-9F * static_cast<float>(magnitude) : std::bit_cast<float>((magnitude + 960) << 20);
  return (code & 128) != 0 ? -value : value;
}

constexpr float e8m0_value(uint32_t code) {
  if (code == 255) return std::bit_cast<float>(0x7FC00000U);
  return code == 0 ? 0x1p-127F : std::bit_cast<float>(code << 23);
}

// From Dettmers et al. 2023, QLoRA, appendix E.
constexpr float nf4_value(uint32_t code) {
  constexpr float kQuantiles[16] = {
      -1.0F,         -0.696192801F, -0.525073051F, -0.394917488F, -0.284441382F, -0.184773430F, -0.0910500363F, 0.0F,
      0.0795802996F, 0.160930201F,  0.246112302F,  0.337915242F,  0.440709829F,  0.562617004F,  0.722956836F,   1.0F};
  return kQuantiles[code];
}

constexpr float element_value(Quantization mode, uint32_t code) {
  if (mode == Quantization::Affine) return static_cast<float>(code);
  if (mode == Quantization::Nf4) return nf4_value(code);
  return mode == Quantization::MxFp8 || mode == Quantization::BlockFp8 ? e4m3_value(code) : e2m1_value(code);
}

// Of a scale that is stored as U8.
constexpr float byte_scale_value(Quantization mode, uint32_t code) {
  return mode == Quantization::NvFp4 ? e4m3_value(code) : e8m0_value(code);
}

}  // namespace ferrule
