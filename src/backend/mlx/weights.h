#pragma once

#include <optional>
#include <string>

#include "backend/mlx/lazy_memory.h"
#include "core/weight_matrix.h"

// Quantized weights as MLX takes them. Its affine, MXFP4, MXFP8 and NVFP4 layouts are ours.
namespace ferrule::mlx {

bool has_mlx_kernels(const WeightFormat& format);
// For slow_path(): empty if the format has them, or is not quantized.
std::string why_decoded(const WeightFormat& format);

// The arguments of MLX's quantized products.
struct Planes {
  array codes;  // uint32
  array scales;
  std::optional<array> biases;
  std::string mode;
};

// With `matrices`, the rows are that many matrices along a first axis.
Planes read_planes(LazyMemory& memory, const WeightMatrix& matrix, int64_t matrices = 0);
// What MLX copies to multiply the matrix with activations of that type: usually nothing.
size_t conversion_bytes(const WeightMatrix& matrix, DType type);

// Float32 values of the given rows, or of all.
array decode(LazyMemory& memory, const WeightMatrix& matrix, const std::optional<array>& rows = std::nullopt);
// The temporary arrays of that, for each weight.
constexpr size_t kDecodeBytes = 16;

// Of a quantized matrix. The columns start at a group.
WeightMatrix col_range(const WeightMatrix& matrix, Piece cols);

}  // namespace ferrule::mlx
