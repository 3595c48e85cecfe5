#include "backend/cuda/hopper/instructions.cuh"
#include "backend/cuda/hopper/streamed_product.h"
#include "backend/cuda/hopper/tensor_map.h"

// With a small batch a product takes as long as reading the weights, so the aim is that memory never rests. A block
// fills its ring with weights while earlier kernels still run, and lets the next ones start well before its last loads.
//
// The weights are the left factor, so that the instruction's width can follow the number of tokens. The blocks of a
// cluster share one tile's terms, and add up their sums through each other's shared memory.
namespace ferrule::cuda {
namespace {

constexpr int kOutputs = 128;  // of a tile
constexpr int kDepth = 64;     // terms in a stage
constexpr int kRowBytes = kDepth * 2;
constexpr int kWeightBytes = kOutputs * kRowBytes;
constexpr int kWorkerWarps = kOutputs / kFragment;
constexpr int kThreads = (kWorkerWarps + 2) * kWarp;
constexpr int kRingBytes = 110 * 1024;  // two blocks share a multiprocessor
constexpr int kMaxSplits = 8;
constexpr int kLateSteps = 32;  // that a block has yet to fetch when it releases the next kernel
constexpr size_t kLargeBytes = size_t{24} << 20;
constexpr int64_t kLongRow = 2048;  // from this length on, large weights gain even for one token
constexpr int kAlignment = 1024;
constexpr int kSumsStride = kOutputs + 4;  // keeps the tokens of a warp in different banks

struct Plan {
  CUtensorMap input;
  CUtensorMap weights;
  kernel::Matmul call;
  int splits;
  bool constant_weights;
};

template <int Tokens>
struct Ring : RingPlace<kRingBytes / (kWeightBytes + Tokens * kRowBytes)> {
  static constexpr int kStageBytes = kWeightBytes + Tokens * kRowBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;
  static constexpr int kBytes = kAlignment + kStages * (kStageBytes + 16);

  uint32_t base;

  __device__ uint32_t weights() const { return base + this->stage * kStageBytes; }
  __device__ uint32_t input() const { return weights() + kWeightBytes; }
  __device__ Barrier filled() const { return {base + kStages * kStageBytes + 16 * this->stage}; }
  __device__ Barrier emptied() const { return {filled().address + 8}; }
};

// Leaves the block's sums as a table [token][output] in place of the stages.
template <class T, int Tokens>
__device__ void work(Ring<Tokens> ring, int warp, int steps) {
  Sums sums[Tokens / kFragment];
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const uint64_t left = describe(ring.weights() + warp / 4 * (kWeightBytes / 2), kRowBytes, 0);
    const uint64_t right = describe(ring.input(), kRowBytes, 0);
    ring.filled().wait(ring.lap);
    begin_products(sums);
#pragma unroll
    for (int k = 0; k < kDepth; k += kFragment) multiply_add<T, false>(sums, moved(left, k * 2), moved(right, k * 2));
    commit_products();
    await_products<0>(sums);
    if (lane_index() == 0) ring.emptied().arrive();
  }
  sync_threads_at(1, kWorkerWarps * kWarp);
  auto* table = reinterpret_cast<float*>(&pack_at(ring.base));
#pragma unroll
  for (int n = 0; n < Tokens / kFragment; ++n) {
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) {
      table[(n * kFragment + Sums::col(i)) * kSumsStride + warp * kFragment + Sums::row(i)] = sums[n][i];
    }
  }
}

// The cluster's warps share out the tokens.
template <class T>
__device__ void add_up(const Plan& plan, uint32_t sums, int first_output, int split) {
  const kernel::Matmul& call = plan.call;
  const int col = first_output + lane_index() * 4;
  if (col >= call.c.cols) return;
  const auto bias = call.bias.data != nullptr ? load<T, 4>(call.bias, 0, col) : Floats<4>{};
  for (int token = warp_index() * plan.splits + split; token < call.c.rows; token += kThreads / kWarp * plan.splits) {
    const uint32_t place = sums + (token * kSumsStride + lane_index() * 4) * sizeof(float);
    Floats<4> parts[kMaxSplits] = {};
#pragma unroll
    for (int block = 0; block < kMaxSplits; ++block) {
      if (block < plan.splits) parts[block] = read_from_block(place, block);
    }
    Floats<4> total{};
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (const Floats<4>& part : parts) total[i] += part[i];
      total[i] = call.alpha * total[i] + bias[i];
    }
    call.c.dtype == DType::F32 ? store<float>(call.c, token, col, total) : store<T>(call.c, token, col, total);
  }
}

// After the workers come a warp that feeds the weights, and one for the input.
template <class T, int Tokens>
__global__ void __launch_bounds__(kThreads, 2) streamed_product_kernel(const __grid_constant__ Plan plan) {
  Ring<Tokens> ring{{}, round_up<uint32_t>(shared_address(&shared_as<char>()), kAlignment)};
  if (threadIdx.x < ring.kStages) {
    const Ring<Tokens> own{{static_cast<int>(threadIdx.x)}, ring.base};
    own.filled().initialize(2);
    own.emptied().initialize(kWorkerWarps);
  } else if (threadIdx.x == kWarp) {
    prefetch_map(plan.weights);
    prefetch_map(plan.input);
  }
  __syncthreads();

  const int split = blockIdx.x % plan.splits;
  const int first_output = blockIdx.x / plan.splits * kOutputs;
  const int steps = ceil_div(static_cast<int>(plan.call.a.cols), int{kDepth});
  const int first = split * steps / plan.splits;
  const int end = (split + 1) * steps / plan.splits;
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  const bool feeds_weights = warp == kWorkerWarps;
  if (!feeds_weights || !plan.constant_weights) wait_for_predecessor();
  if (warp < kWorkerWarps) {
    work<T>(ring, warp, end - first);
  } else if (is_elected()) {
    for (int step = first; step < end; ++step, ring.advance()) {
      ring.emptied().wait(ring.lap ^ 1);
      if (feeds_weights) {
        ring.filled().arrive_expecting(kWeightBytes);
        fetch_box(ring.weights(), plan.weights, first_output, step * kDepth, ring.filled(), false);
        if (step == max(end - 1 - kLateSteps, first)) release_successor();
      } else {
        ring.filled().arrive_expecting(Tokens * kRowBytes);
        fetch_box(ring.input(), plan.input, 0, step * kDepth, ring.filled(), false);
      }
    }
  }
  __syncwarp();
  sync_cluster();
  add_up<T>(plan, ring.base, first_output, split);
  // The other blocks may still be reading this one's sums.
  __syncwarp();
  if (plan.splits > 1) sync_cluster();
}

template <int Tokens>
void multiply(Context& context, const kernel::Matmul& call) {
  const int64_t tiles = ceil_div<int64_t>(call.c.cols, kOutputs);
  const int64_t steps = ceil_div<int64_t>(call.a.cols, kDepth);
  const int64_t wanted_blocks = context.gpu.multiprocessors * 3 / 2;
  const int64_t splits = std::max<int64_t>(std::min<int64_t>({wanted_blocks / tiles, steps / 2, kMaxSplits}), 1);
  const Plan plan{.input = box_map(call.a, Tokens, kDepth),
                  .weights = box_map(call.b, kOutputs, kDepth),
                  .call = call,
                  .splits = static_cast<int>(splits),
                  .constant_weights = context.is_constant(call.b)};
  with_half(call.a.dtype, [&]<class T>(T) {
    launch(context, streamed_product_kernel<T, Tokens>,
           {blocks(tiles * splits), kThreads, Ring<Tokens>::kBytes, plan.splits}, plan);
  });
}

}  // namespace

bool multiply_streamed(Context& context, const kernel::Matmul& call) {
  // As measured on an H100: with fewer rows the plain kernel is quicker, and with more cuBLASLt.
  const bool is_large = call.b.bytes() >= kLargeBytes;
  const bool is_quickest = is_large ? (call.a.rows > 2 || call.a.cols >= kLongRow) && call.a.rows <= 64
                                    : call.a.rows > 8 && call.a.rows <= 32;
  if (!context.gpu.hopper || !is_quickest || !call.transpose_b || call.accumulate || !is_half(call.a.dtype) ||
      !packed(call.a, call.b, call.c, call.bias)) {
    return false;
  }
  if (call.a.rows <= 16) {
    multiply<16>(context, call);
  } else if (call.a.rows <= 32) {
    multiply<32>(context, call);
  } else {
    multiply<64>(context, call);
  }
  return true;
}

}  // namespace ferrule::cuda
