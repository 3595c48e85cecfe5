#pragma once

#include "backend/cuda/context.h"

namespace ferrule::cuda {

// out[i] = the decoded weights of row indices[i], or zeros for -1, from `first_col` on.
// Without indices it takes the rows in order.
void decode_rows(Context& context, const WeightMatrix& matrix, const Tensor& indices, int64_t first_col,
                 const Tensor& out);

// Decodes call.quantized_b piece by piece into scratch, after kProductScratchBytes, and multiplies with each.
void multiply_quantized(Context& context, const kernel::Matmul& call);
size_t decoded_piece_bytes(const kernel::Matmul& call);

}  // namespace ferrule::cuda
