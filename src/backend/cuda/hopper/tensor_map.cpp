#include "backend/cuda/hopper/tensor_map.h"

#include <array>

#include "backend/cuda/context.h"
#include "core/error.h"

namespace ferrule::cuda {
namespace {

// The module does not link the driver, so that it loads on machines without one.
auto find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
        "looking up a function of the driver");
  if (function == nullptr) throw Error("the NVIDIA driver lacks cuTensorMapEncodeTiled; update it");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

CUtensorMap encode(const Tensor& matrix, unsigned rank, int64_t width, std::array<int, 3> box, bool swizzled = true) {
  static const auto encoder = find_encoder();
  const auto size = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const std::array sizes = {size(width), size(matrix.rows), size(matrix.cols / width)};
  const std::array strides = {size(matrix.rows == 1 ? matrix.cols : matrix.stride) * size_of(matrix.dtype),
                              size(width) * size_of(matrix.dtype)};
  const std::array<cuuint32_t, 3> steps = {1, 1, 1};
  const bool has_bytes = matrix.dtype == DType::U8;
  const size_t row_bytes = box[0] * size_of(matrix.dtype);
  const auto swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                         : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const CUresult status =
      encoder(&map, has_bytes ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, matrix.data,
              sizes.data(), strides.data(), reinterpret_cast<const cuuint32_t*>(box.data()), steps.data(),
              CU_TENSOR_MAP_INTERLEAVE_NONE, swizzled ? swizzle : CU_TENSOR_MAP_SWIZZLE_NONE,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error("the NVIDIA driver cannot describe a [{}, {}] matrix to the copy engine (error {})", matrix.rows,
                matrix.cols, static_cast<int>(status));
  }
  return map;
}

}  // namespace

CUtensorMap box_map(const Tensor& matrix, int box_rows, int box_cols) {
  return encode(matrix, 2, matrix.cols, {box_cols, box_rows, 1});
}

CUtensorMap strip_map(const Tensor& matrix, int box_rows, int box_cols, int boxes) {
  return encode(matrix, 3, box_cols, {box_cols, box_rows, boxes});
}

CUtensorMap byte_map(const Tensor& matrix, int box_rows, int box_cols, bool swizzled) {
  return encode(matrix, 2, matrix.cols, {box_cols, box_rows, 1}, swizzled);
}

}  // namespace ferrule::cuda
