#include "backend/cuda/packs.cuh"
#include "backend/cuda/quantized.h"

namespace ferrule::cuda {
namespace {

constexpr int64_t kPieceElements = int64_t{16} << 20;
constexpr int64_t kPieceStep = 128;  // pieces have a multiple of this many of c's columns

// A scale or a bias.
__device__ float group_value(const WeightMatrix& matrix, const Tensor& plane, int64_t row, int64_t group) {
  if (plane.dtype == DType::U8) return byte_scale_value(matrix.format.mode, *at<uint8_t>(plane, row, group));
  if (plane.dtype == DType::F32) return *at<float>(plane, row, group);
  return plane.dtype == DType::BF16 ? load<Bf16, 1>(plane, row, group)[0] : load<F16, 1>(plane, row, group)[0];
}

// A pack lies within one group.
template <class T, int N>
__global__ void decode_rows_kernel(WeightMatrix matrix, Tensor indices, int64_t first_col, Tensor out) {
  begin_kernel();
  const WeightFormat& format = matrix.format;
  for_each_pack<N>(out, [&](int64_t out_row, int64_t out_col) {
    const int64_t row = indices.data != nullptr ? int_at(indices, out_row) : out_row;
    const int64_t col = first_col + out_col;
    Floats<N> weights{};
    if (row >= 0) {
      const float scale = group_value(matrix, matrix.scales, row, col / format.group);
      const float bias = format.has_biases() ? group_value(matrix, matrix.biases, row, col / format.group) : 0;
      for (int i = 0; i < N; ++i) {
        const uint32_t code = code_at(at<uint8_t>(matrix.codes, row), format.bits, col + i);
        weights[i] = __fmul_rn(element_value(format.mode, code), scale) + bias;
      }
    }
    store<T>(out, out_row, out_col, weights);
  });
}

}  // namespace

void decode_rows(Context& context, const WeightMatrix& matrix, const Tensor& indices, int64_t first_col,
                 const Tensor& out) {
  with_packs(out.dtype, packed(out) && first_col % kPack == 0, [&]<class T>(T, auto width) {
    launch(context, decode_rows_kernel<T, width()>, pack_grid(out, width), matrix, indices, first_col, out);
  });
}

size_t decoded_piece_bytes(const kernel::Matmul& call) {
  const int64_t inner = call.a.cols;
  return std::min(inner * call.c.cols, std::max(kPieceElements, inner * kPieceStep)) * size_of(call.a.dtype);
}

void multiply_quantized(Context& context, const kernel::Matmul& call) {
  const int64_t inner = call.a.cols;
  const int64_t step = std::max(kPieceElements / inner / kPieceStep, int64_t{1}) * kPieceStep;
  const Tensor space{context.scratch.data() + kProductScratchBytes, call.a.dtype};
  for (int64_t first = 0; first < call.c.cols; first += step) {
    const int64_t count = std::min(step, call.c.cols - first);
    kernel::Matmul piece = call;
    piece.quantized_b = {};
    piece.b = call.transpose_b ? space.reshaped(count, inner) : space.reshaped(inner, count);
    piece.c = call.c.col_range(first, count);
    if (call.bias) piece.bias = call.bias.col_range(first, count);
    if (call.transpose_b) {
      decode_rows(context, call.quantized_b.row_range(first, count), {}, 0, piece.b);
    } else {
      decode_rows(context, call.quantized_b, {}, first, piece.b);
    }
    enqueue(context, piece);
  }
}

}  // namespace ferrule::cuda
