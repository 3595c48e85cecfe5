#pragma once

#include "core/weight_matrix.h"

namespace ferrule::cpu {

// Decodes a tile of a quantized matrix: all its rows, and target.cols columns from `first_col`, a multiple of 16.
// The values are those of decode_rows(), but for a fused multiply-add, rounded to the target's type.
void dequantize(const WeightMatrix& matrix, int64_t first_col, const Tensor& target);

}  // namespace ferrule::cpu
