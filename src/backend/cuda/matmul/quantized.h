#pragma once

#include "backend/cuda/context.h"

// Products with a quantized b. Decoding in registers serves few tokens and the common formats, and decoding to
// scratch all else. Each way multiplies by the same weights: the decoded values, rounded to a's type.
namespace ferrule::cuda::quantized {

// These return false and do nothing if the call does not suit them. Up to 8 tokens, which stay in shared memory:
bool multiply_few_rows(Context& context, const kernel::Matmul& call);
// The same for one token, together with the call that makes it.
bool multiply_few_rows(Context& context, const kernel::Matmul& call, const kernel::AddRmsNorm& producer);
bool multiply_few_rows(Context& context, const kernel::Matmul& call, const kernel::Activate& producer);
// As many tokens as make it quicker than decoding to scratch.
bool multiply_batch(Context& context, const kernel::Matmul& call);
// Whether the call has few enough tokens for those, but a format or a layout that they cannot read.
bool lacks_decoder(const kernel::Matmul& call);

// Decodes b a tile at a time into scratch, after kProductScratchBytes, and multiplies by each as by any matrix.
void multiply_by_tiles(Context& context, const kernel::Matmul& call);
size_t tile_bytes(const kernel::Matmul& call);

// For kernels that need no workspace: room for all of b at the start of scratch. Absent if b takes several tiles.
Tensor whole_tile(const Context& context, const kernel::Matmul& call);

// out[i] = the weights of row indices[i], or zeros for -1, from `first_col` on, which starts a pack.
// Without indices it takes the rows in order.
void decode_rows(Context& context, const WeightMatrix& matrix, const Tensor& indices, int64_t first_col,
                 const Tensor& out);

}  // namespace ferrule::cuda::quantized
