#include "backend/cuda/matmul/few_rows.h"

#include "backend/cuda/activations.cuh"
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
// So few outputs take no more than a block on each multiprocessor, and then longer rows pay too.
constexpr int64_t kFewOutputs = 512;
constexpr int64_t kMaxColsOfFewOutputs = 8192;

constexpr int kMaxSiblings = 3;
// A larger product has a launch to itself, since another kernel may be quicker for it.
constexpr size_t kMaxSiblingBytes = size_t{16} << 20;

using Calls = std::span<const kernel::Matmul>;

// The products of one launch, which share their input. An unused one starts past the last block.
template <int Count>
struct Products {
  kernel::Matmul calls[Count];
  unsigned first_blocks[Count];

  __device__ int of_this_block() const {
    int index = 0;
    for (int i = 1; i < Count; ++i) index += blockIdx.x >= first_blocks[i] ? 1 : 0;
    return index;
  }
};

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
__device__ const T* produce(const kernel::Activate& call, const Tensor&) {
  T* input = &shared_as<T>();
  for (int col = threadIdx.x * kPack; col < call.out.cols; col += blockDim.x * kPack) {
    const auto out = activated<T, kPack>(call, 0, col);
    store(input + col, out);
    if (blockIdx.x == 0) store<T>(call.out, 0, col, out);
  }
  __syncthreads();
  return input;
}

// A dot product may take its terms in any order, so each lane's pack serves as its part of two fragments
// without passing through shared memory.
template <class T, class Producer, int Count>
__global__ void __maxnreg__((std::is_same_v<Producer, kernel::AddRmsNorm> ? (Count > 1 ? 80 : 72) : 64))
    few_rows_kernel(const __grid_constant__ Products<Count> products, Producer producer, unsigned blocks_ahead) {
  __shared__ float of_warp[kMaxWarps][kFewRows][kBlockOutputs];
  const int own = products.of_this_block();
  const kernel::Matmul& call = products.calls[own];
  const int inner = static_cast<int>(call.a.cols);
  const int lane_row = lane_index() / 4;
  const int64_t first_output = int64_t{blockIdx.x - products.first_blocks[own]} * kBlockOutputs;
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

template <int Count, class Producer>
void multiply(Context& context, Calls calls, const Producer& producer) {
  Products<Count> products;
  unsigned block_count = 0;
  size_t weight_bytes = 0;
  bool constant_weights = true;
  for (size_t i = 0; i < Count; ++i) {
    products.first_blocks[i] = block_count;
    if (i >= calls.size()) continue;
    products.calls[i] = calls[i];
    block_count += ceil_div<unsigned>(calls[i].c.cols, kBlockOutputs);
    weight_bytes += calls[i].b.bytes();
    constant_weights &= context.is_constant(calls[i].b);
  }
  const Tensor& input = calls.front().a;
  const int64_t warps = std::min<int64_t>(ceil_div<int64_t>(input.cols, kWarpCols), kMaxWarps);
  const Grid grid{blocks(block_count), static_cast<int>(warps * kWarp),
                  std::is_same_v<Producer, NoProducer> ? 0 : input.bytes()};
  const unsigned blocks_ahead =
      weight_bytes <= kMaxReadAheadBytes ? block_count : kResidentBlocks * context.gpu.multiprocessors;
  with_half(input.dtype, [&]<class T>(T) {
    launch(context, few_rows_kernel<T, Producer, Count>, grid, products, producer, constant_weights ? blocks_ahead : 0);
  });
}

// Besides its input.
bool uses(const kernel::Matmul& call, const Tensor& tensor) {
  const WeightMatrix& matrix = call.quantized_b;
  return std::ranges::any_of(std::array{call.b, call.c, call.bias, matrix.codes, matrix.scales, matrix.biases},
                             [&](const Tensor& used) { return overlap(tensor, used); });
}

// Whether the products can repeat the call that makes `output`, whose further tensors are `others`. Blocks run in any
// order, so neither side may write what the other uses.
bool are_fed_by(Calls calls, const Tensor& output, std::initializer_list<Tensor> others) {
  const auto is_apart = [&](const Tensor& other) {
    return packed(other) && std::ranges::none_of(calls, [&](const kernel::Matmul& call) { return uses(call, other); });
  };
  return calls.front().a == output && output.rows == 1 && is_apart(output) && std::ranges::all_of(others, is_apart);
}

bool pays_to_absorb(Calls calls) {
  int64_t outputs = 0;
  for (const kernel::Matmul& call : calls) outputs += call.c.cols;
  return outputs <= kMaxAbsorbingOutputs &&
         calls.front().a.cols <= (outputs <= kFewOutputs ? kMaxColsOfFewOutputs : kMaxAbsorbedCols);
}

template <class Producer>
bool absorb(Context& context, const kernel::Matmul& call, const Producer& producer, const Tensor& output,
            std::initializer_list<Tensor> others) {
  const Calls calls(&call, 1);
  if (!are_fed_by(calls, output, others)) return false;
  if (call.quantized_b) return quantized::multiply_few_rows(context, call, producer);
  if (!has_few_rows(call) || !pays_to_absorb(calls)) return false;
  multiply<1>(context, calls, producer);
  return true;
}

// The first calls, as far as they are small products of one input of which none writes what another uses.
std::vector<kernel::Matmul> siblings_at_start(std::span<const Kernel> calls) {
  std::vector<kernel::Matmul> siblings;
  for (const Kernel& any : calls.first(std::min<size_t>(calls.size(), kMaxSiblings))) {
    const auto* call = std::get_if<kernel::Matmul>(&any);
    if (call == nullptr || !has_few_rows(*call) || call->b.bytes() > kMaxSiblingBytes) break;
    const auto joins = [&](const kernel::Matmul& other) {
      return other.a == call->a && !uses(other, call->c) && !uses(*call, other.c);
    };
    if (!std::ranges::all_of(siblings, joins)) break;
    siblings.push_back(*call);
  }
  return siblings;
}

}  // namespace

bool multiply_few_rows(Context& context, const kernel::Matmul& call) {
  if (!has_few_rows(call)) return false;
  multiply<1>(context, {&call, 1}, NoProducer{});
  return true;
}

size_t enqueue_sibling_products(Context& context, std::span<const Kernel> calls) {
  const auto* norm = std::get_if<kernel::AddRmsNorm>(&calls.front());
  const std::vector<kernel::Matmul> products = siblings_at_start(calls.subspan(norm != nullptr ? 1 : 0));
  if (products.size() < 2) return 0;
  if (norm == nullptr) {
    multiply<kMaxSiblings>(context, products, NoProducer{});
    return products.size();
  }
  if (!are_fed_by(products, norm->y, {norm->x, norm->update, norm->weight, norm->sum}) || !pays_to_absorb(products))
    return 0;
  multiply<kMaxSiblings>(context, products, *norm);
  return 1 + products.size();
}

bool enqueue_fused(Context& context, const kernel::AddRmsNorm& first, const kernel::Matmul& second) {
  return absorb(context, second, first, first.y, {first.x, first.update, first.weight, first.sum});
}

bool enqueue_fused(Context& context, const kernel::Activate& first, const kernel::Matmul& second) {
  return absorb(context, second, first, first.out, {first.gate_up});
}

}  // namespace ferrule::cuda
