#include "backend/cuda/matmul/quantized.h"
#include "backend/cuda/matmul/quantized_packs.cuh"
#include "backend/cuda/matmul/tile_product.cuh"
#include "backend/cuda/slow_paths.h"
#include "backend/head_products.h"

namespace ferrule::cuda {
namespace {

constexpr size_t kDecodedBytes = size_t{64} << 20;

// A plain block has a few tokens, and passes over a head's weights 32 rows and 8 packs at a time.
constexpr int kPlainTokens = 4;
constexpr int kPlainThreads = 256;
constexpr int kPlainRows = kPlainThreads / kRowLanes;
constexpr int kPlainCols = kRowLanes * kPack;

struct Plan {
  explicit Plan(const kernel::HeadMatmul& call)
      : call(call),
        rows(static_cast<int>(call.b.rows() - (call.heads - 1) * call.b_step)),
        cols(static_cast<int>(call.b.cols)),
        inputs(call.transpose_b ? cols : rows),
        outputs(call.transpose_b ? rows : cols),
        packed_a(packed(call.a) && call.a_step % kPack == 0),
        packed_b(packed(call.b.codes)) {}

  kernel::HeadMatmul call;
  int rows;  // of a head's weights
  int cols;
  int inputs;
  int outputs;
  bool packed_a;
  bool packed_b;
};

// Zeros stand for those from `count` on.
template <class T>
__device__ Floats<kPack> load_up_to(const T* source, int count, bool is_packed) {
  if (is_packed) return load<kPack>(source);
  Floats<kPack> values;
  for (int i = 0; i < kPack; ++i) values[i] = i < count ? static_cast<float>(source[i]) : 0;
  return values;
}

// Zeros stand for weights past the end of the row.
template <class T>
__device__ Floats<kPack> weights_at(const Plan& plan, int64_t row, int col) {
  const WeightMatrix& matrix = plan.call.b;
  const int count = plan.cols - col;
  if (!matrix.format.quantized()) return load_up_to(at<T>(matrix.codes, row, col), count, plan.packed_b);
  // Only 8-bit floats can end within a pack, and their code 0 is 0.
  const uint64_t codes = count < kPack ? quantized::read_codes<0>(at<uint8_t>(matrix.codes, row, col), count)
                                       : quantized::codes_at(matrix, row, col);
  const auto [scale, bias] = quantized::scaling_at(matrix, row, col);
  return matrix.format.bits == 4 ? quantized::weights_of(codes, 4, scale, bias)
                                 : quantized::weights_of(codes, matrix.format.bits, scale, bias);
}

__device__ void prefetch_weights(const WeightMatrix& matrix, int64_t row, int col) {
  const auto fetch = [&](const Tensor& plane, int index) {
    if (plane.data != nullptr) prefetch(plane.data + (row * plane.stride + index) * size_of(plane.dtype));
  };
  if (!matrix.format.quantized()) return fetch(matrix.codes, col);
  if (threadIdx.x % kRowLanes != 0) return;
  fetch(matrix.codes, col / kPack * matrix.format.bits);
  fetch(matrix.scales, col >> (__ffs(matrix.format.group) - 1));
  fetch(matrix.biases, col >> (__ffs(matrix.format.group) - 1));
}

template <class T, int N>
__device__ void put(const kernel::HeadMatmul& call, int64_t token, int output, Floats<N> sums) {
  T* target = at<T>(call.c, token, blockIdx.y * call.c_step + output);
  const Floats<N> start = call.accumulate ? load<N>(target) : Floats<N>{};
  for (int i = 0; i < N; ++i) sums[i] = start[i] + call.alpha * sums[i];
  store(target, sums);
}

// For any type, format and alignment.
template <class T, bool Transposed>
__global__ void __launch_bounds__(kPlainThreads, 4) plain_head_kernel(Plan plan) {
  const kernel::HeadMatmul& call = plan.call;
  const int first_row = threadIdx.x / kRowLanes + (Transposed ? blockIdx.z * kPlainRows : 0);
  const int first_col = threadIdx.x % kRowLanes * kPack + (Transposed ? 0 : blockIdx.z * kPlainCols);
  const auto for_each_own_pack = [&](auto body) {
#pragma unroll 1
    for (int row = first_row, col = first_col; row < plan.rows && col < plan.cols;) {
      body(blockIdx.y * call.b_step + row, col, Transposed ? col : row);
      Transposed ? col += kPlainCols : row += kPlainRows;
    }
  };
  release_successor();
  if (blockIdx.x == 0) for_each_own_pack([&](int64_t row, int col, int) { prefetch_weights(call.b, row, col); });
  quantized::list_elements(call.b.format);
  wait_for_predecessor();

  const int64_t first_token = int64_t{blockIdx.x} * kPlainTokens;
  const auto tokens = static_cast<int>(min(call.a.rows - first_token, int64_t{kPlainTokens}));
  float sums[kPlainTokens][Transposed ? 1 : kPack] = {};
  for_each_own_pack([&](int64_t row, int col, int input) {
    const Floats<kPack> weights = weights_at<T>(plan, row, col);
#pragma unroll
    for (int token = 0; token < kPlainTokens; ++token) {
      if (token >= tokens) break;
      const T* a = at<T>(call.a, first_token + token, blockIdx.y * call.a_step + input);
      if constexpr (Transposed) {
        const Floats<kPack> x = load_up_to(a, plan.cols - col, plan.packed_a);
        for (int i = 0; i < kPack; ++i) sums[token][0] += x[i] * weights[i];
      } else {
        for (int i = 0; i < kPack; ++i) sums[token][i] += static_cast<float>(*a) * weights[i];
      }
    }
  });

  if constexpr (Transposed) {
#pragma unroll
    for (int token = 0; token < kPlainTokens; ++token) {
      const float sum = reduce_lanes(sums[token][0], kRowLanes);
      if (threadIdx.x % kRowLanes == token && token < tokens && first_row < plan.rows) {
        put<T, 1>(call, first_token + token, first_row, {sum});
      }
    }
  } else {
    static_assert(kPlainTokens * kPlainCols == kPlainThreads);
    __shared__ float of_warp[kPlainThreads / kWarp][kPlainThreads];
#pragma unroll
    for (int token = 0; token < kPlainTokens; ++token) {
      if (token >= tokens) break;
      for (int i = 0; i < kPack; ++i) {
        float sum = sums[token][i];
        for (int distance = kRowLanes; distance < kWarp; distance *= 2)
          sum += __shfl_xor_sync(kAllLanes, sum, distance);
        if (lane_index() < kRowLanes) of_warp[warp_index()][token * kPlainCols + lane_index() * kPack + i] = sum;
      }
    }
    __syncthreads();
    const int token = threadIdx.x / kPlainCols;
    const int output = blockIdx.z * kPlainCols + threadIdx.x % kPlainCols;
    if (token >= tokens || output >= plan.cols) return;
    float sum = 0;
    for (const auto& part : of_warp) sum += part[threadIdx.x];
    put<T, 1>(call, first_token + token, output, {sum});
  }
}

template <class T, bool Transposed>
using HeadProduct = TileProduct<T, Depth::AlongRows, Transposed ? Depth::AlongRows : Depth::DownColumns>;

template <class T, bool Transposed>
__global__ void __launch_bounds__(kProductThreads, 4) head_tiles_kernel(Plan plan) {
  begin_kernel();
  const kernel::HeadMatmul& call = plan.call;
  const int col_tiles = ceil_div(plan.outputs, kProductCols);
  const int token = blockIdx.x / col_tiles * kProductRows;
  const int output = blockIdx.x % col_tiles * kProductCols;
  const Operand<T> a{at<T>(call.a, token, blockIdx.y * call.a_step), call.a.stride,
                     static_cast<int>(call.a.rows) - token, plan.inputs};
  const Operand<T> b{at<T>(call.b.codes, blockIdx.y * call.b_step), call.b.codes.stride, plan.rows, plan.cols};
  HeadProduct<T, Transposed> product;
  product.add(a, Transposed ? b.from(output, 0) : b.from(0, output));
  product.for_each(a.rows, plan.outputs - output,
                   [&](int row, int col, const Floats<4>& sums) { put<T>(call, token + row, output + col, sums); });
}

template <bool Transposed>
void multiply_plainly(Context& context, const Plan& plan) {
  const dim3 grid = blocks(ceil_div<int64_t>(plan.call.a.rows, kPlainTokens), plan.call.heads,
                           ceil_div(plan.outputs, Transposed ? kPlainRows : kPlainCols));
  with_float(plan.call.a.dtype,
             [&]<class T>(T) { launch(context, plain_head_kernel<T, Transposed>, {grid, kPlainThreads}, plan); });
}

template <bool Transposed>
void multiply_tiles(Context& context, const Plan& plan) {
  const dim3 grid =
      blocks(ceil_div<int64_t>(plan.call.a.rows, kProductRows) * ceil_div(plan.outputs, kProductCols), plan.call.heads);
  with_half(plan.call.a.dtype, [&]<class T>(T) {
    launch(context, head_tiles_kernel<T, Transposed>, HeadProduct<T, Transposed>::grid(grid), plan);
  });
}

// On an H100 they are quicker as soon as the plain kernel would read the weights twice.
bool wants_tiles(const kernel::HeadMatmul& call) { return is_half(call.a.dtype) && call.a.rows > kPlainTokens; }

int64_t rows_decoded_at_once(const Plan& plan) {
  const auto with_room = static_cast<int64_t>(kDecodedBytes / (plan.cols * size_of(plan.call.a.dtype)));
  return std::clamp<int64_t>(with_room, plan.rows, plan.call.b.rows());
}

bool has_packs(const Plan& plan) {
  const kernel::HeadMatmul& call = plan.call;
  return plan.packed_a && packed(call.c) && call.c_step % kPack == 0 && (call.b.format.quantized() || plan.packed_b);
}

}  // namespace

std::string slow_path(const kernel::HeadMatmul& call) {
  if (!wants_tiles(call) || has_packs(Plan(call))) return {};
  return "latent attention's products for each head run without tensor cores, which need sizes that are multiples of 8";
}

size_t scratch_bytes(const kernel::HeadMatmul& call) {
  if (!wants_tiles(call) || !call.b.format.quantized()) return 0;
  return rows_decoded_at_once(Plan(call)) * call.b.cols * size_of(call.a.dtype);
}

void enqueue(Context& context, const kernel::HeadMatmul& call) {
  const Plan plan(call);
  const bool is_quantized = call.b.format.quantized();
  if (!wants_tiles(call) || !has_packs(plan)) {
    return (call.transpose_b ? multiply_plainly<true> : multiply_plainly<false>)(context, plan);
  }
  const auto multiply = call.transpose_b ? multiply_tiles<true> : multiply_tiles<false>;
  if (!is_quantized) return multiply(context, plan);
  const int64_t step = call.b_step == 0 ? call.heads : (rows_decoded_at_once(plan) - plan.rows) / call.b_step + 1;
  for (int64_t first = 0; first < call.heads; first += step) {
    kernel::HeadMatmul some = some_heads(call, first, std::min(step, call.heads - first));
    const Tensor decoded = Tensor{context.scratch.data(), call.a.dtype}.reshaped(some.b.rows(), plan.cols);
    quantized::decode_rows(context, some.b, {}, 0, decoded);
    some.b = unquantized(decoded);
    multiply(context, Plan(some));
  }
}

}  // namespace ferrule::cuda
