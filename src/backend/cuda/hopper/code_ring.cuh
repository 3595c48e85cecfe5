#pragma once

#include "backend/cuda/experts/grouped.cuh"
#include "backend/cuda/hopper/instructions.cuh"
#include "backend/cuda/hopper/tensor_map.h"

// What the grouped GEMMs share whose quantized weights are decoded in registers, on their way to wgmma.
//
// Blocks stay for the whole launch, and draw tiles of up to 192 outputs and 192 rows of an expert from a counter. The
// copy engine fills a ring with codes and rows, a span of terms at a time. Three groups of warps each decode the
// weights of 64 outputs while the others multiply. The instruction's width follows the tile's rows, so that few rows
// are bound by reading the codes, and many by multiplying.
//
// A Way is one direction for one format. It has kPartStep, kSpanTerms, kTableBytes, kFeederArrivals, the registers of
// both sides, feed(), multiply<Parts>() and write().
namespace ferrule::cuda::grouped::codes {

constexpr int kGroups = 3;
constexpr int kGroupWarps = 4;
constexpr int kWorkerWarps = kGroups * kGroupWarps;
constexpr int kThreads = (kGroupWarps + kWorkerWarps) * kWarp;

constexpr int kBoxOutputs = 64;  // of one instruction
constexpr int kBoxBytes = 4096;  // their codes in a span
constexpr int kCodeBytes = kGroups * kBoxBytes;
constexpr int kRowBytes = kDepth * 2;  // of a box of the input
constexpr int kMaxParts = 12;          // of 16 rows
constexpr int kMaxStages = 8;
constexpr int kRingBytes = 208 * 1024;
constexpr int kAlignment = 1024;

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
};

__device__ inline Signals& signals() {
  __shared__ Signals all;
  return all;
}

// One side's place in the ring. A stage holds the codes, any table of their scales, and the input. Stages are smaller,
// and so more, where experts have few rows.
struct Ring {
  int stage = 0;
  uint32_t lap = 0;

  __device__ uint32_t codes(const CodePlan& plan) const {
    return round_up<uint32_t>(shared_address(&shared_as<char>()), kAlignment) + stage * plan.stage_bytes;
  }
  template <class Way>
  __device__ uint32_t input(const CodePlan& plan) const {
    return codes(plan) + kCodeBytes + Way::kTableBytes;
  }
  __device__ Barrier filled() const { return {shared_address(&signals().barriers[stage][0])}; }
  __device__ Barrier emptied() const { return {shared_address(&signals().barriers[stage][1])}; }
  __device__ void advance(const CodePlan& plan) {
    if (++stage < plan.stages) return;
    stage = 0;
    lap ^= 1;
  }
};

__device__ inline void release(Barrier emptied) {
  if (lane_index() == 0) emptied.arrive();
}

// The boxes of outputs are shared out evenly, since a lone group could not keep the tensor cores busy.
template <class Way>
__device__ Task draw_task(const CodePlan& plan, int turn) {
  const unsigned index = turn == 0 ? blockIdx.x : gridDim.x + atomicAdd(&plan.list.counts->drawn, 1);
  const unsigned tile_tasks = plan.products.count * plan.output_tiles;
  if (index / tile_tasks >= plan.list.counts->tiles) return {};
  const Rows tile = plan.list.tiles[index / tile_tasks];
  const unsigned boxes = ceil_div(static_cast<int>(plan.products.list[0].call.c.cols), int{kBoxOutputs});
  const unsigned output_tile = index % plan.output_tiles;
  const int first = output_tile * boxes / plan.output_tiles;
  const int end = (output_tile + 1) * boxes / plan.output_tiles;
  return {tile, index % tile_tasks >= plan.output_tiles ? 1 : 0, first * kBoxOutputs, end - first,
          round_up(ceil_div(tile.count, int{kFragment}), int{Way::kPartStep})};
}

// Starts to fill a stage. `fetch_codes` takes the address and first output of a box.
template <class Way, class FetchCodes>
__device__ void fetch_span(const CodePlan& plan, const Task& task, const Ring& ring, int span, FetchCodes fetch_codes) {
  ring.filled().arrive_expecting(task.boxes * kBoxBytes + task.parts * kFragment * Way::kSpanTerms * 2);
#pragma unroll 1
  for (int box = 0; box < task.boxes; ++box)
    fetch_codes(ring.codes(plan) + box * kBoxBytes, task.output + box * kBoxOutputs);
  fetch_strip(ring.input<Way>(plan), plan.inputs[task.parts - 1], task.tile.first, span * (Way::kSpanTerms / kDepth),
              ring.filled(), false);
}

// Adds the products with one box of a span's input.
template <class T, int Parts>
__device__ __forceinline__ void multiply_box(Sums (&sums)[Parts], Left (&weights)[kDepthParts], uint64_t input,
                                             int box) {
  pin(weights);
  begin_products(sums);
#pragma unroll
  for (int i = 0; i < kDepthParts; ++i) {
    multiply_add<T, false>(sums, weights[i], moved(input, box * Parts * kFragment * kRowBytes + i * kFragment * 2));
  }
  commit_products();
  await_products<0>(sums);
}

// Sets only the sums of the tile's parts. Zeros in the others would take registers that the products need.
union TileSums {
  Sums parts[kMaxParts];

  __device__ TileSums() {}
};

template <class Way, int Parts = Way::kPartStep>
__device__ __forceinline__ void multiply(const CodePlan& plan, const Task& task, int parts, Ring& ring, int warp,
                                         TileSums& all) {
  if constexpr (Parts < kMaxParts) {
    if (parts > Parts) return multiply<Way, Parts + Way::kPartStep>(plan, task, parts, ring, warp, all);
  }
  auto& sums = reinterpret_cast<Sums(&)[Parts]>(all.parts);
#pragma unroll
  for (int n = 0; n < Parts; ++n) sums[n] = {};
  __builtin_assume(plan.spans > 0);
  Way::multiply(plan, task, ring, warp, sums);
}

// A task is announced with its first stage.
template <class Way>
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
    TileSums sums;
    multiply<Way>(plan, task, parts, ring, warp, sums);
    Way::write(plan.products.list[task.product].call, Task{task}, parts, warp, sums.parts);
  }
}

template <class Way>
__global__ void __launch_bounds__(kThreads, 1) grouped_codes_kernel(const __grid_constant__ CodePlan plan) {
  if (threadIdx.x < kMaxStages) {
    const Ring own{static_cast<int>(threadIdx.x)};
    own.filled().initialize(Way::kFeederArrivals);
    own.emptied().initialize(kWorkerWarps);
  } else if (threadIdx.x == kWarp) {
    for (int i = 0; i < plan.products.count; ++i) prefetch_map(plan.codes[i]);
  }
  __syncthreads();
  wait_for_predecessor();
  release_successor();
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  if (warp < kGroupWarps) {
    give_up_registers<Way::kFeederRegisters>();
    Way::feed(plan, warp);
  } else {
    claim_registers<Way::kWorkerRegisters>();
    work<Way>(plan, warp - kGroupWarps);
  }
}

// `input` has the sorted rows, in whole boxes.
template <class Way>
void run(Context& context, Calls calls, const Tensor& input) {
  constexpr int kRowStep = Way::kPartStep * kFragment;
  const Call& call = calls.front();
  // Tiles have room for twice an expert's even share.
  const auto even_share = ceil_div<int64_t>(call.c.rows, experts_of(call));
  const int tile_rows =
      round_up<int>(std::clamp<int64_t>(2 * even_share, 4 * kFragment, kMaxParts * kFragment), kRowStep);
  CodePlan plan{.products = products_of(context, calls),
                .list = list_tiles(context, call, tile_rows, kRowStep),
                .spans = ceil_div<int>(input.cols, +Way::kSpanTerms),
                .stage_bytes = kCodeBytes + Way::kTableBytes + tile_rows * Way::kSpanTerms * 2,
                .output_tiles = ceil_div<int>(call.c.cols, kGroups * kBoxOutputs)};
  plan.stages = std::min(kRingBytes / plan.stage_bytes, int{kMaxStages});
  for (int rows = kRowStep; rows <= tile_rows; rows += kRowStep) {
    plan.inputs[rows / kFragment - 1] = strip_map(input, rows, kDepth, Way::kSpanTerms / kDepth);
  }
  const int box_rows = call.transpose_b ? kBoxOutputs : Way::kSpanTerms;
  for (size_t i = 0; i < calls.size(); ++i) {
    plan.codes[i] = byte_map(calls[i].b.codes, box_rows, kBoxBytes / box_rows, !call.transpose_b);
  }
  const int64_t tasks = int64_t{plan.list.most} * plan.products.count * plan.output_tiles;
  launch(context, grouped_codes_kernel<Way>,
         {blocks(std::min<int64_t>(tasks, context.gpu.multiprocessors)), kThreads, kAlignment + kRingBytes}, plan);
}

}  // namespace ferrule::cuda::grouped::codes
