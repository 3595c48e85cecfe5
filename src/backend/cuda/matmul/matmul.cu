#include "backend/cuda/hopper/streamed_product.h"
#include "backend/cuda/matmul/blas.h"
#include "backend/cuda/matmul/few_rows.h"
#include "backend/cuda/matmul/products.cuh"
#include "backend/cuda/matmul/quantized.h"
#include "backend/cuda/slow_paths.h"

namespace ferrule::cuda {
namespace {

// c = sums + bias, added to c if the call accumulates.
template <class T>
__global__ void finish_product_kernel(kernel::Matmul call, Tensor sums) {
  begin_kernel();
  for_each_pack<1>(call.c,
                   [&](int64_t row, int64_t col) { finish_product<T>(call, row, col, *at<float>(sums, row, col)); });
}

// Some of cuBLASLt's kernels round a 16-bit product before they add to it. So it makes pieces in float32, which
// lie in scratch after its workspace, and the additions are ours.
void multiply_then_add(Context& context, const kernel::Matmul& call) {
  constexpr int64_t kPieceElements = (kProductScratchBytes - Blas::kWorkspaceBytes) / sizeof(float);
  const Tensor space{context.scratch.data() + Blas::kWorkspaceBytes};
  const int64_t col_step = std::min<int64_t>(call.c.cols, 2048);
  const int64_t row_step = kPieceElements / col_step / kPack * kPack;
  for (int64_t row = 0; row < call.c.rows; row += row_step) {
    for (int64_t col = 0; col < call.c.cols; col += col_step) {
      const Tensor sums = space.reshaped(std::min(row_step, call.c.rows - row), std::min(col_step, call.c.cols - col));
      context.blas->multiply(
          {.a = call.transpose_a ? call.a.col_range(row, sums.rows) : call.a.row_range(row, sums.rows),
           .b = call.transpose_b ? call.b.row_range(col, sums.cols) : call.b.col_range(col, sums.cols),
           .c = sums,
           .transpose_a = call.transpose_a,
           .transpose_b = call.transpose_b,
           .alpha = call.alpha},
          context.scratch.data(), context.stream);
      const kernel::Matmul piece{.c = call.c.row_range(row, sums.rows).col_range(col, sums.cols),
                                 .accumulate = call.accumulate,
                                 .bias = call.bias ? call.bias.col_range(col, sums.cols) : Tensor{}};
      with_float(call.a.dtype,
                 [&]<class T>(T) { launch(context, finish_product_kernel<T>, pack_grid(sums, 1), piece, sums); });
    }
  }
}

}  // namespace

size_t scratch_bytes(const kernel::Matmul& call) {
  return kProductScratchBytes + (call.quantized_b ? quantized::tile_bytes(call) : 0);
}

std::string slow_path(const kernel::Matmul& call) {
  if (call.quantized_b && quantized::lacks_decoder(call)) {
    return "these quantized weights are unpacked anew for every step, since only affine4 and affine8 with 16-bit "
           "scales and groups of 32 or more, mxfp4 and block FP8 have kernels that read them directly";
  }
  // A product with a narrow side, such as a gate or an adapter, costs little on any kernel.
  constexpr int64_t kNarrow = 256;
  if (!call.b || std::min(call.b.rows, call.b.cols) < kNarrow || packed(call.b)) return {};
  return "some GEMMs take cuBLASLt's kernels for unaligned rows, since a width of the model is no multiple of 8";
}

void enqueue(Context& context, const kernel::Matmul& call) {
  if (call.quantized_b) {
    if (quantized::multiply_few_rows(context, call) || quantized::multiply_batch(context, call)) return;
    return quantized::multiply_by_tiles(context, call);
  }
  if (multiply_streamed(context, call) || multiply_few_rows(context, call)) return;
  const bool blas_adds_bias = is_half(call.c.dtype) && call.transpose_b && packed(call.a, call.b, call.c, call.bias);
  if ((call.accumulate && is_half(call.c.dtype)) || (call.bias && !blas_adds_bias)) {
    return multiply_then_add(context, call);
  }
  context.blas->multiply(call, context.scratch.data(), context.stream);
}

}  // namespace ferrule::cuda
