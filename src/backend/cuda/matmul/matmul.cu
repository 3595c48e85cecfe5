#include "backend/cuda/activations.cuh"
#include "backend/cuda/hopper/streamed_product.h"
#include "backend/cuda/matmul/blas.h"
#include "backend/cuda/matmul/products.cuh"
#include "backend/cuda/matmul/quantized.h"
#include "backend/cuda/tiles.cuh"

namespace ferrule::cuda {
namespace {

// A product of a few rows with a weight matrix takes as long as reading the weights. A block reads 8 rows of
// them, and each of its warps 256 columns of those at a time.
constexpr int kFewRows = 8;
constexpr int kBlockOutputs = 8;
constexpr int kLoads = 8;
constexpr int kLoadCols = 4 * kPack;
constexpr int kWarpCols = kLoads * kLoadCols;
constexpr int kMaxWarps = 16;
// Weights are read while earlier kernels still run: all of them if a fair share fits in the GPU's registers, and else
// only those of the first blocks, since reading ahead is slower.
constexpr size_t kMaxReadAheadBytes = size_t{32} << 20;
constexpr int kResidentBlocks = 2;

// Every block repeats the call that it absorbs, which pays only while a launch costs more.
constexpr int64_t kMaxAbsorbedCols = 3072;
constexpr int64_t kMaxAbsorbingOutputs = 16384;

struct NoProducer {};

// These return the product's input, after making it in shared memory if need be. Block 0 also writes the
// absorbed call's outputs.
template <class T>
__device__ const T* produce(const NoProducer&, const Tensor& a) {
  return at<T>(a, 0);
}

template <class T>
__device__ const T* produce(const kernel::AddRmsNorm& call, const Tensor&) {
  T* input = &shared_as<T>();
  add_rms_norm<T, kPack>(call, 0, [&](int64_t col, const Floats<kPack>& sum, const Floats<kPack>& y) {
    store(input + col, y);
    if (blockIdx.x != 0) return;
    if (call.sum.data != nullptr) store<T>(call.sum, 0, col, sum);
    store<T>(call.y, 0, col, y);
  });
  __syncthreads();
  return input;
}

template <class T>
__device__ const T* produce(const kernel::SwiGlu& call, const Tensor&) {
  T* input = &shared_as<T>();
  for (int col = threadIdx.x * kPack; col < call.out.cols; col += blockDim.x * kPack) {
    const auto out = swiglu<T, kPack>(call, 0, col);
    store(input + col, out);
    if (blockIdx.x == 0) store<T>(call.out, 0, col, out);
  }
  __syncthreads();
  return input;
}

// A dot product may take its terms in any order, so each lane's pack serves as its part of two fragments
// without passing through shared memory.
template <class T, class Producer>
__global__ void __maxnreg__((std::is_same_v<Producer, kernel::AddRmsNorm> ? 72 : 64))
    few_rows_kernel(kernel::Matmul call, Producer producer, unsigned blocks_ahead) {
  __shared__ float of_warp[kMaxWarps][kFewRows][kBlockOutputs];
  const int inner = static_cast<int>(call.a.cols);
  const int lane_row = lane_index() / 4;
  const int64_t first_output = int64_t{blockIdx.x} * kBlockOutputs;
  const T* weights = at<T>(call.b, min(first_output + lane_row, call.b.rows - 1));
  uint4 packs[kLoads];
  const auto weights_at = [&](int col) {
    return col < inner ? __ldcs(reinterpret_cast<const uint4*>(weights + col)) : uint4{};
  };
  const auto read_weights = [&](int first) {
    for (int i = 0; i < kLoads; ++i) packs[i] = weights_at(first + i * kLoadCols);
  };
  const int lane_col = lane_index() % 4 * kPack;
  int first = warp_index() * kWarpCols;
  if (blockIdx.x < blocks_ahead) {
    // The running kernels' loads would queue behind a burst of ours. So each load waits for the last but one, and
    // the next kernel for all of them, through a zero that the compiler cannot foresee.
    const auto zero = static_cast<uint32_t>(call.a.rows / (2 * kFewRows));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      packs[i] = weights_at(first + lane_col + i * kLoadCols + (i < 2 ? 0 : packs[max(i - 2, 0)].x & zero));
    }
    if ((packs[kLoads - 1].x & zero) == 0) release_successor();
  } else {
    begin_kernel();
    read_weights(first + lane_col);
  }
  if constexpr (std::is_same_v<Producer, kernel::AddRmsNorm>) {
    if (threadIdx.x * kPack < inner) prefetch(at<T>(producer.weight, 0, threadIdx.x * kPack));
  }
  wait_for_predecessor();

  const T* input = produce<T>(producer, call.a) + lane_row * call.a.stride;
  float sums[4] = {};
  while (true) {
    for (int i = 0; i < kLoads; ++i) {
      const int col = first + lane_col + i * kLoadCols;
      const uint4 x = lane_row < call.a.rows && col < inner ? *reinterpret_cast<const uint4*>(input + col) : uint4{};
      multiply_add_half<T>(sums, {x.x, 0, x.y, 0}, packs[i].x, packs[i].y);
      multiply_add_half<T>(sums, {x.z, 0, x.w, 0}, packs[i].z, packs[i].w);
    }
    first += blockDim.x / kWarp * kWarpCols;
    if (first >= inner) break;
    read_weights(first + lane_col);
  }
  for (int i = 0; i < 2; ++i) of_warp[warp_index()][lane_row][Sums::col(i)] = sums[i];
  __syncthreads();

  for (int i = threadIdx.x; i < call.a.rows * kBlockOutputs; i += blockDim.x) {
    const int row = i / kBlockOutputs;
    const int64_t col = first_output + i % kBlockOutputs;
    if (col >= call.c.cols) continue;
    float value = 0;
    for (int warp = 0; warp < blockDim.x / kWarp; ++warp) value += of_warp[warp][row][i % kBlockOutputs];
    finish_product<T>(call, row, col, call.alpha * value);
  }
}

bool has_few_rows(const kernel::Matmul& call) {
  return call.b && call.transpose_b && call.a.rows <= kFewRows && is_half(call.a.dtype) && packed(call.a, call.b);
}

template <class Producer>
void multiply_few_rows(Context& context, const kernel::Matmul& call, const Producer& producer) {
  const int64_t warps = std::min<int64_t>(ceil_div<int64_t>(call.a.cols, kWarpCols), kMaxWarps);
  const Grid grid{blocks(ceil_div<int64_t>(call.c.cols, kBlockOutputs)), static_cast<int>(warps * kWarp),
                  std::is_same_v<Producer, NoProducer> ? 0 : call.a.bytes()};
  const unsigned blocks_ahead =
      call.b.bytes() <= kMaxReadAheadBytes ? grid.blocks.x : kResidentBlocks * context.gpu.multiprocessors;
  with_half(call.a.dtype, [&]<class T>(T) {
    launch(context, few_rows_kernel<T, Producer>, grid, call, producer, context.is_constant(call.b) ? blocks_ahead : 0);
  });
}

// `others` are the producer's tensors besides its output. Blocks run in any order, so neither call may write
// what the other uses.
template <class Producer>
bool absorb(Context& context, const kernel::Matmul& call, const Producer& producer, const Tensor& output,
            std::initializer_list<Tensor> others) {
  const WeightMatrix& matrix = call.quantized_b;
  const std::array used = {call.b, call.c, call.bias, matrix.codes, matrix.scales, matrix.biases};
  const auto is_apart = [&](const Tensor& other) {
    return packed(other) && std::ranges::none_of(used, [&](const Tensor& tensor) { return overlap(other, tensor); });
  };
  if (call.a != output || output.rows != 1 || !is_apart(output) || !std::ranges::all_of(others, is_apart)) return false;
  if (matrix) return quantized::multiply_few_rows(context, call, producer);
  if (!has_few_rows(call) || output.cols > kMaxAbsorbedCols || call.c.cols > kMaxAbsorbingOutputs) return false;
  multiply_few_rows(context, call, producer);
  return true;
}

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

void enqueue(Context& context, const kernel::Matmul& call) {
  if (call.quantized_b) {
    if (quantized::multiply_few_rows(context, call) || quantized::multiply_batch(context, call)) return;
    return quantized::multiply_by_tiles(context, call);
  }
  if (multiply_streamed(context, call)) return;
  if (has_few_rows(call)) return multiply_few_rows(context, call, NoProducer{});
  const bool blas_adds_bias = is_half(call.c.dtype) && call.transpose_b && packed(call.a, call.b, call.c, call.bias);
  if ((call.accumulate && is_half(call.c.dtype)) || (call.bias && !blas_adds_bias)) {
    return multiply_then_add(context, call);
  }
  context.blas->multiply(call, context.scratch.data(), context.stream);
}

bool enqueue_fused(Context& context, const kernel::AddRmsNorm& first, const kernel::Matmul& second) {
  return absorb(context, second, first, first.y, {first.x, first.update, first.weight, first.sum});
}

bool enqueue_fused(Context& context, const kernel::SwiGlu& first, const kernel::Matmul& second) {
  return absorb(context, second, first, first.out, {first.gate_up});
}

}  // namespace ferrule::cuda
