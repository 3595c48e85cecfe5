#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/weight_matrix.h"

// Converting between formats in host memory. Rows are independent, so callers split work by rows.
namespace ferrule {

// affine2 to affine8 (groups of 64, or as in "affine4-g32"), mxfp4, mxfp8, nvfp4, nf4 and fp4. Affine scales get
// `float_type`. Throws InputError for any other name.
WeightFormat parse_weight_format(std::string_view name, DType float_type);
// The same, from the fields of an MLX config. Empty if MLX has no such format.
std::optional<WeightFormat> mlx_weight_format(std::string_view mode, int64_t bits, int64_t group, DType float_type);
// "affine", "mxfp4" and so on.
std::string_view name_of(Quantization mode);
// As parse_weight_format takes it; of an unquantized format, its dtype.
std::string name_of(const WeightFormat& format);

// Whether rows of this length can have the format.
bool can_hold(const WeightFormat& format, int64_t cols);
size_t row_bytes(const WeightFormat& format, int64_t cols);

// `values` is [rows, cols] float32, contiguous. The matrix may have any format, None too.
void decode_rows(const WeightMatrix& matrix, float* values);
// Throws InputError if a quantized matrix is given a value that is not finite, which its codes would hide.
void encode_rows(const float* values, const WeightMatrix& matrix);

}  // namespace ferrule
