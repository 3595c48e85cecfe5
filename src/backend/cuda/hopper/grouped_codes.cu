#include "backend/cuda/experts/grouped.cuh"
#include "backend/cuda/hopper/instructions.cuh"
#include "backend/cuda/hopper/tensor_map.h"

// A grouped GEMM whose quantized weights are decoded in registers, on their way to wgmma.
//
// Blocks stay for the whole launch, and draw tiles of up to 256 outputs and 128 rows of an expert from a counter. One
// thread has the copy engine fill a ring with codes and arranged rows, a span at a time. Four groups of warps each
// decode 64 outputs' weights while the others multiply. The instruction's width follows the tile's rows, so few
// rows take as long as reading the codes, and many as long as multiplying.
namespace ferrule::cuda::grouped {
namespace {

using quantized::kSpanStrips;

constexpr int kGroups = 4;
constexpr int kGroupWarps = 4;
constexpr int kWorkerWarps = kGroups * kGroupWarps;
constexpr int kThreads = (kGroupWarps + kWorkerWarps) * kWarp;
constexpr int kFeederRegisters = 32;
constexpr int kWorkerRegisters = 112;

constexpr int kBoxOutputs = 64;  // of one instruction
constexpr int kSpanBytes = kSpanStrips * sizeof(uint4);
constexpr int kBoxBytes = kBoxOutputs * kSpanBytes;
constexpr int kCodeBytes = kGroups * kBoxBytes;
constexpr int kRowBytes = kDepth * 2;  // of a box of the input
constexpr int kMaxParts = 8;           // of 16 rows
constexpr int kMaxStages = 8;
constexpr int kRingBytes = 204 * 1024;
constexpr int kAlignment = 1024;

// The instruction's width goes up by so many parts. Only the usual formats get all widths, which cost code.
template <class Decoder>
constexpr int kPartStep =
    std::is_same_v<Decoder, quantized::MxFp4Decoder<Bf16>> || std::is_same_v<Decoder, quantized::NibbleDecoder<Bf16>>
        ? 1
        : 2;

// A span of the input, as boxes one after the other.
template <class Decoder>
constexpr int kInputBoxes = kSpanStrips * Decoder::kPacks * kPack / kDepth;

struct CodePlan {
  CUtensorMap inputs[kMaxParts];  // for each height of a tile
  CUtensorMap codes[2];
  Products products;
  TileList list;
  int spans;
  int stages;
  int stage_bytes;
  int output_tiles;  // of one product
};

struct Task {
  Rows tile;
  int product;
  int output;
  int boxes;
  int parts;  // none once the work is done
};

struct Signals {
  // The feeder is at most a ring's length of tasks ahead.
  static constexpr int kTasks = 2 * kMaxStages;

  uint64_t barriers[kMaxStages][2];
  Task tasks[kTasks];
  Passage passages[kWorkerWarps];
};

__device__ Signals& signals() {
  __shared__ Signals all;
  return all;
}

// One side's place in the ring. A stage holds the codes, and then the input. Stages are smaller, and so more, where
// experts have few rows.
struct Ring {
  int stage = 0;
  uint32_t lap = 0;

  __device__ uint32_t codes(const CodePlan& plan) const {
    return round_up<uint32_t>(shared_address(&shared_as<char>()), kAlignment) + stage * plan.stage_bytes;
  }
  __device__ Barrier filled() const { return {shared_address(&signals().barriers[stage][0])}; }
  __device__ Barrier emptied() const { return {shared_address(&signals().barriers[stage][1])}; }
  __device__ void advance(const CodePlan& plan) {
    if (++stage < plan.stages) return;
    stage = 0;
    lap ^= 1;
  }
};

__device__ void release(Barrier emptied) {
  if (lane_index() == 0) emptied.arrive();
}

// The boxes of outputs are shared out evenly, since a lone group could not keep the tensor cores busy.
template <class Decoder>
__device__ Task task_of(const CodePlan& plan, unsigned index) {
  const unsigned tile_tasks = plan.products.count * plan.output_tiles;
  if (index / tile_tasks >= plan.list.counts->tiles) return {};
  const Rows tile = plan.list.tiles[index / tile_tasks];
  const unsigned boxes = ceil_div(static_cast<int>(plan.products.list[0].call.c.cols), int{kBoxOutputs});
  const unsigned output_tile = index % plan.output_tiles;
  const int first = output_tile * boxes / plan.output_tiles;
  const int end = (output_tile + 1) * boxes / plan.output_tiles;
  return {tile, index % tile_tasks >= plan.output_tiles ? 1 : 0, first * kBoxOutputs, end - first,
          round_up(ceil_div(tile.count, int{kFragment}), int{kPartStep<Decoder>})};
}

// The rows of scales are too oddly spaced for the copy engine, so workers read them through the L2 cache.
template <class Decoder>
__device__ void prefetch_scalings(const CodePlan& plan, const Task& task) {
  const quantized::Strips& strips = plan.products.list[task.product].strips;
  const int row = task.tile.weight_row + task.output;
  const int row_bytes = (strips.row_strips >> strips.group_shift) * sizeof(typename Decoder::Scale);
  const int bytes = min(task.boxes * kBoxOutputs, strips.rows - row) * row_bytes;
  prefetch_range(strips.scales + int64_t{row} * row_bytes, bytes);
  if constexpr (Decoder::kAffine) prefetch_range(strips.biases + int64_t{row} * row_bytes, bytes);
}

// A task is announced with its first stage.
template <class Decoder>
__device__ void feed(const CodePlan& plan) {
  Ring ring;
  for (int turn = 0;; ++turn) {
    const Task task =
        task_of<Decoder>(plan, turn == 0 ? blockIdx.x : gridDim.x + atomicAdd(&plan.list.counts->drawn, 1));
    signals().tasks[turn % Signals::kTasks] = task;
    if (task.parts == 0) {
      ring.emptied().wait(ring.lap ^ 1);
      return ring.filled().arrive();
    }
    prefetch_scalings<Decoder>(plan, task);
#pragma unroll 1
    for (int span = 0; span < plan.spans; ++span, ring.advance(plan)) {
      ring.emptied().wait(ring.lap ^ 1);
      ring.filled().arrive_expecting(task.boxes * kBoxBytes +
                                     task.parts * kFragment * kInputBoxes<Decoder> * kRowBytes);
#pragma unroll 1
      for (int box = 0; box < task.boxes; ++box) {
        fetch_box(ring.codes(plan) + box * kBoxBytes, plan.codes[task.product],
                  task.tile.weight_row + task.output + box * kBoxOutputs, span * kSpanBytes, ring.filled(), false);
      }
      fetch_strip(ring.codes(plan) + kCodeBytes, plan.inputs[task.parts - 1], task.tile.first,
                  span * kInputBoxes<Decoder>, ring.filled(), false);
    }
  }
}

template <class Decoder, int Parts>
__device__ __forceinline__ void multiply(const CodePlan& plan, const Task& task, Ring& ring, int warp,
                                         Sums (&all_sums)[kMaxParts]) {
  using T = typename Decoder::Type;
  const Product& product = plan.products.list[task.product];
  const quantized::Strips& matrix = product.strips;
  int rows[2];
  quantized::Strip strips[2] = {};
  const auto read_scalings = [&](int span) {
    for (int half = 0; half < 2; ++half) {
      const uint32_t index =
          quantized::strip_index(matrix, rows[half], span * kSpanStrips + lane_index() % kSpanStrips);
      quantized::read_scaling<Decoder>(matrix, index, strips[half]);
    }
  };
  for (int half = 0; half < 2; ++half) {
    const int output = task.output + warp * kFragment + Sums::row_of_half(half);
    rows[half] = task.tile.weight_row + min(output, static_cast<int>(product.call.c.cols) - 1);
  }
  read_scalings(0);

  auto& sums = reinterpret_cast<Sums(&)[Parts]>(all_sums);
  for (Sums& part : sums) part = {};
  __builtin_assume(plan.spans > 0);
#pragma unroll 1
  for (int span = 0; span < plan.spans; ++span, ring.advance(plan)) {
    const uint32_t own = ring.codes(plan) + warp * kFragment * kSpanBytes + lane_index() * sizeof(uint4);
    const uint64_t input = describe(ring.codes(plan) + kCodeBytes, kRowBytes, 0);
    ring.filled().wait(ring.lap);
    for (int half = 0; half < 2; ++half) strips[half].codes = pack_at(own + half * kWarp * sizeof(uint4));
    const Decoder upper(strips[0], matrix.scale_type);
    const Decoder lower(strips[1], matrix.scale_type);
    read_scalings(span + 1);
#pragma unroll
    for (int box = 0; box < Decoder::kPacks / 2; ++box) {
      const quantized::Factors early(upper, lower, 2 * box);
      const quantized::Factors late(upper, lower, 2 * box + 1);
      Left weights[] = {early.first, early.second, late.first, late.second};
      pin(weights);
      begin_products(sums);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        multiply_add<T, false>(sums, weights[i], moved(input, box * Parts * kFragment * kRowBytes + i * kFragment * 2));
      commit_products();
      await_products<0>(sums);
    }
    release(ring.emptied());
  }
}

template <class Decoder, int Parts = kPartStep<Decoder>>
__device__ __forceinline__ void multiply_any(const CodePlan& plan, const Task& task, int parts, Ring& ring, int warp,
                                             Sums (&sums)[kMaxParts]) {
  if constexpr (Parts < kMaxParts) {
    if (parts > Parts) return multiply_any<Decoder, Parts + kPartStep<Decoder>>(plan, task, parts, ring, warp, sums);
  }
  multiply<Decoder, Parts>(plan, task, ring, warp, sums);
}

template <class Decoder>
__device__ void work(const CodePlan& plan, int warp) {
  Ring ring;
  for (int turn = 0;; ++turn) {
    ring.filled().wait(ring.lap);
    const Task& task = signals().tasks[turn % Signals::kTasks];
    // The shuffles tell the compiler that all lanes agree.
    const int parts = __shfl_sync(kAllLanes, task.parts, 0);
    if (parts == 0) return;
    if (warp / kGroupWarps >= __shfl_sync(kAllLanes, task.boxes, 0)) {
      for (int span = 0; span < plan.spans; ++span, ring.advance(plan)) {
        ring.filled().wait(ring.lap);
        __syncwarp();
        release(ring.emptied());
      }
      continue;
    }
    // Zeros in the parts that a tile lacks would take registers that the products need.
    union Unset {
      Sums sums[kMaxParts];
      __device__ Unset() {}
    } unset;
    auto& sums = unset.sums;
    multiply_any<Decoder>(plan, task, parts, ring, warp, sums);
    const Rows tile = task.tile;
    const int output = task.output + warp * kFragment;
    const Call& call = plan.products.list[task.product].call;
#pragma unroll
    for (int n = 0; n < kMaxParts; ++n) {
      if (n < parts) signals().passages[warp].write<typename Decoder::Type>(call, tile, n * kFragment, output, sums[n]);
    }
  }
}

template <class Decoder>
__global__ void __launch_bounds__(kThreads, 1) grouped_codes_kernel(const __grid_constant__ CodePlan plan) {
  if (threadIdx.x < kMaxStages) {
    const Ring own{static_cast<int>(threadIdx.x)};
    own.filled().initialize(1);
    own.emptied().initialize(kWorkerWarps);
  } else if (threadIdx.x == kWarp) {
    for (int i = 0; i < plan.products.count; ++i) prefetch_map(plan.codes[i]);
  }
  __syncthreads();
  wait_for_predecessor();
  release_successor();
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0) - kGroupWarps;
  if (warp < 0) {
    give_up_registers<kFeederRegisters>();
    if (warp == -1 && is_elected()) feed<Decoder>(plan);
  } else {
    claim_registers<kWorkerRegisters>();
    work<Decoder>(plan, warp);
  }
}

}  // namespace

void multiply_codes_on_hopper(Context& context, Calls calls, const Tensor& arranged) {
  const Call& call = calls.front();
  quantized::with_decoder(as_matmul(call), [&]<class Decoder>(std::type_identity<Decoder>) {
    constexpr int kRowStep = kPartStep<Decoder> * kFragment;
    // Tiles have room for twice an expert's even share.
    const auto even_share = ceil_div<int64_t>(call.c.rows, experts_of(call));
    const auto tile_rows = static_cast<int>(
        std::clamp<int64_t>(round_up<int64_t>(2 * even_share, kRowStep), 4 * kFragment, kMaxParts * kFragment));
    CodePlan plan{.products = products_of(context, calls),
                  .list = list_tiles(context, call, tile_rows, kRowStep),
                  .spans = static_cast<int>(arranged.cols / (kInputBoxes<Decoder> * kDepth)),
                  .stage_bytes = kCodeBytes + tile_rows * kInputBoxes<Decoder> * kRowBytes,
                  .output_tiles = ceil_div<int>(call.c.cols, kGroups * kBoxOutputs)};
    plan.stages = std::min(kRingBytes / plan.stage_bytes, int{kMaxStages});
    for (int rows = kRowStep; rows <= tile_rows; rows += kRowStep) {
      plan.inputs[rows / kFragment - 1] = strip_map(arranged, rows, kDepth, kInputBoxes<Decoder>);
    }
    for (size_t i = 0; i < calls.size(); ++i) plan.codes[i] = byte_map(calls[i].b.codes, kBoxOutputs, kSpanBytes);
    const int64_t tasks = int64_t{plan.list.most} * plan.products.count * plan.output_tiles;
    launch(context, grouped_codes_kernel<Decoder>,
           {blocks(std::min<int64_t>(tasks, context.gpu.multiprocessors)), kThreads, kAlignment + kRingBytes}, plan);
  });
}

}  // namespace ferrule::cuda::grouped
