#include "backend/mlx/weights.h"

#include "core/error.h"
#include "core/quantize.h"

namespace ferrule::mlx {
namespace {

bool has_aligned_words(const Tensor& codes) {
  return reinterpret_cast<uintptr_t>(codes.data) % 4 == 0 && (codes.rows == 1 || codes.stride % 4 == 0);
}

mx::Shape shape_of(const Tensor& plane, int64_t matrices) {
  return matrices > 0 ? dims(matrices, plane.rows / matrices, plane.cols) : dims(plane.rows, plane.cols);
}

array read_words(LazyMemory& memory, const Tensor& codes, int64_t matrices) {
  if (!has_aligned_words(codes)) return mx::view(duplicate(memory.read(codes, shape_of(codes, matrices))), mx::uint32);
  const Tensor words{codes.data, DType::U32, codes.rows, codes.cols / 4, codes.stride / 4};
  return memory.read(words, shape_of(words, matrices));
}

// What each byte of codes stands for: [256, 8 / bits].
array byte_table(const WeightFormat& format) {
  std::vector<float> values;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    for (int shift = 0; shift < 8; shift += format.bits)
      values.push_back(element_value(format.mode, (byte >> shift) & ((1U << format.bits) - 1)));
  }
  return array(values.data(), dims(256, 8 / format.bits));
}

array scale_values(const array& scales, Quantization mode) {
  if (scales.dtype() != mx::uint8) return wide(scales);
  std::array<float, 256> values{};
  for (uint32_t byte = 0; byte < values.size(); ++byte) values[byte] = byte_scale_value(mode, byte);
  return mx::take(array(values.data(), dims(values.size())), scales);
}

}  // namespace

bool has_mlx_kernels(const WeightFormat& format) {
  return format.quantized() && mlx_weight_format(name_of(format.mode), format.bits, format.group, format.dtype);
}

std::string why_decoded(const WeightFormat& format) {
  if (!format.quantized() || has_mlx_kernels(format)) return {};
  return format_text(
      "{} weights are decoded again for each product; MLX multiplies affine, mxfp4, mxfp8 and nvfp4 "
      "directly, and `ferrule convert --quantize` makes those",
      name_of(format));
}

Planes read_planes(LazyMemory& memory, const WeightMatrix& matrix, int64_t matrices) {
  const auto read = [&](const Tensor& plane) { return memory.read(plane, shape_of(plane, matrices)); };
  return {read_words(memory, matrix.codes, matrices), read(matrix.scales),
          matrix.biases ? std::optional(read(matrix.biases)) : std::nullopt, std::string(name_of(matrix.format.mode))};
}

size_t conversion_bytes(const WeightMatrix& matrix, DType type) {
  if (!matrix.format.quantized()) return matrix.codes.contiguous() ? 0 : matrix.codes.bytes();
  // MLX brings scales, biases and activations to one type.
  const bool widens = matrix.biases && matrix.format.dtype != type && matrix.format.dtype != DType::F32;
  return (widens ? 2 * sizeof(float) * matrix.scales.count() : 0) +
         (has_aligned_words(matrix.codes) ? 0 : matrix.codes.bytes());
}

array decode(LazyMemory& memory, const WeightMatrix& matrix, const std::optional<array>& rows) {
  const WeightFormat& format = matrix.format;
  const auto read = [&](const Tensor& plane) {
    return rows ? mx::take(memory.read(plane), *rows, 0) : memory.read(plane);
  };
  const array codes = read(matrix.codes);
  const array scales = scale_values(read(matrix.scales), format.mode);
  if (format.mode == Quantization::Affine && has_mlx_kernels(format)) {
    return mx::dequantize(mx::view(rows ? codes : duplicate(codes), mx::uint32), scales, wide(read(matrix.biases)),
                          format.group, format.bits);
  }
  if (8 % format.bits != 0) throw InputError("the MLX device cannot decode {} weights", name_of(format));

  const int count = codes.shape(0);
  const int64_t padded = matrix.scales.cols * format.group;
  array values = mx::reshape(mx::take(byte_table(format), codes, 0), dims(count, matrix.cols));
  if (padded > matrix.cols) values = mx::concatenate({values, mx::zeros(dims(count, padded - matrix.cols))}, 1);
  values = mx::reshape(values, dims(count, matrix.scales.cols, format.group)) * mx::expand_dims(scales, 2);
  if (matrix.biases) values = values + mx::expand_dims(wide(read(matrix.biases)), 2);
  return part(mx::reshape(values, dims(count, padded)), 1, 0, matrix.cols);
}

WeightMatrix col_range(const WeightMatrix& matrix, Piece cols) {
  const WeightFormat& format = matrix.format;
  const Piece groups{cols.first / format.group, ceil_div<int64_t>(cols.count, format.group)};
  return {format, cols.count, matrix.codes.col_range(cols.first * format.bits / 8, cols.count * format.bits / 8),
          groups.cols(matrix.scales), groups.cols(matrix.biases)};
}

}  // namespace ferrule::mlx
