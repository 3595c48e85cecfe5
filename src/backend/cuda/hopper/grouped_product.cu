#include "backend/cuda/experts/grouped.cuh"
#include "backend/cuda/hopper/ring.cuh"

// Blocks stay for the whole launch, and draw tiles of up to 256 rows of an expert from a counter. While one group of
// workers multiplies, the other reads its weights.
namespace ferrule::cuda::grouped {
namespace {

using groups::kRowBytes;

constexpr int kPartRows = 64;  // of one instruction
constexpr int kMaxParts = 4;
constexpr int kTileRows = kMaxParts * kPartRows;
constexpr int kInputBytes = kTileRows * kRowBytes;
constexpr int kFeederRegisters = 88;
constexpr int kWorkerRegisters = 208;

static_assert(kFeeders == groups::kGroupThreads && kOutputs == groups::kTile && kDepth * 2 == kRowBytes);
static_assert(sizeof(Passage) <= kFragment * kRowBytes);

struct Task {
  Rows tile;  // none once the work is done
  int output;
};

// A stage holds the input, and then the weights.
template <class T>
using Ring = groups::Ring<4, kInputBytes + sizeof(ValueStage<T>), Task>;

template <class T>
__device__ ValueStage<T>& weights_in(const Ring<T>& stage) {
  static_assert(sizeof(ValueStage<T>) % Ring<T>::kAlignment == 0);
  return reinterpret_cast<ValueStage<T>&>(pack_at(stage.address() + kInputBytes));
}

template <class T>
__device__ void feed(const Plan& plan, Ring<T> ring) {
  constexpr int kPassRows = kFeeders / groups::kBoxPacks;
  constexpr int kPasses = kTileRows / kPassRows;
  const Call& call = plan.call;
  const int tile_tasks = ceil_div(static_cast<int>(call.c.cols), int{kOutputs});
  const int own_row = threadIdx.x / groups::kBoxPacks;
  const int own_pack = threadIdx.x % groups::kBoxPacks;
  for (int turn = 0;; ++turn) {
    const int index = groups::draw_number(&plan.list.counts->drawn, turn);
    const bool is_done = index / tile_tasks >= plan.list.counts->tiles;
    const Task task{is_done ? Rows{} : plan.list.tiles[index / tile_tasks], index % tile_tasks * kOutputs};
    ring.owned(turn).announce(task);
    ring.owned(turn).filled().arrive();
    if (is_done) return finish_fetches();

    // Rows past the tile's end keep whatever they hold, since their sums are dropped.
    const int own_rows = task.tile.count - own_row;
    int sources[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources[pass] = source_row(call.a_rows, task.tile.first + min(own_row + pass * kPassRows, task.tile.count - 1));
    }
#pragma unroll 1
    for (int term = 0; term < call.a.cols; term += kDepth) {
      const Ring<T> stage = ring.take();
      const int col = term + own_pack * kPack;
      const T* input = at<T>(call.a, 0, col);
      const uint32_t target = stage.address() + swizzled<kRowBytes>(own_row, own_pack);
      stage.await_room();
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kPassRows >= own_rows) continue;
        fetch_pack(target + pass * kPassRows * kRowBytes,
                   input + int64_t{sources[pass]} * static_cast<int>(call.a.stride), col < call.a.cols);
      }
      weights_in<T>(stage).fetch(plan, task.tile.weight_row, task.output, term);
      stage.filled().arrive_after_all_writes();
    }
  }
}

template <class T, int Parts>
__device__ void work_on(const Plan& plan, const Task& task, Ring<T>& ring) {
  constexpr int kFragments = kPartRows / kFragment;
  const int warp_output = groups::worker_index() * kFragment;
  Sums sums[Parts][kFragments];
#pragma unroll 1
  for (int term = 0; term < plan.call.a.cols; term += kDepth) {
    const Ring<T> stage = ring.take();
    const uint64_t input = describe(stage.address(), kRowBytes, 0);
    stage.await_rows();
    Left weights[kDepthParts];
    weights_in<T>(stage).read(plan, warp_output, weights);
    pin(weights);
#pragma unroll
    for (int part = 1; part < Parts; ++part) pin(sums[part]);
    begin_products(sums[0]);
#pragma unroll
    for (int i = 0; i < kDepthParts * Parts; ++i) {
      multiply_add<T, false>(sums[i % Parts], weights[i / Parts],
                             moved(input, i % Parts * kPartRows * kRowBytes + i / Parts * kFragment * 2));
    }
    commit_products();
    await_products<0>(sums[0]);
#pragma unroll
    for (int part = 1; part < Parts; ++part) pin(sums[part]);
    stage.release();
  }
  auto& passage = reinterpret_cast<Passage&>(pack_at(ring.passage()));
#pragma unroll
  for (int n = 0; n < Parts * kFragments; ++n) {
    passage.write<T>(plan.call, task.tile, n * kFragment, task.output + warp_output,
                     sums[n / kFragments][n % kFragments]);
  }
}

template <class T>
__global__ void __launch_bounds__(groups::kThreads, 1) grouped_product_kernel(const __grid_constant__ Plan plan) {
  quantized::list_elements(plan.call.b.format);
  auto ring = Ring<T>::make();
  begin_kernel();
  if (groups::worker_index() < 0) {
    give_up_registers<kFeederRegisters>();
    feed<T>(plan, ring);
  } else {
    claim_registers<kWorkerRegisters>();
    for (int turn = 0;; ++turn) {
      ring.owned(turn).await_rows();
      const Task task = ring.signals->task;
      const int parts = __shfl_sync(kAllLanes, ceil_div(task.tile.count, int{kPartRows}), 0);
      __syncwarp();
      ring.owned(turn).release();
      if (parts == 0) return;
      if (parts == 1) work_on<T, 1>(plan, task, ring);
      if (parts == 2) work_on<T, 2>(plan, task, ring);
      if (parts == 3) work_on<T, 3>(plan, task, ring);
      if (parts == kMaxParts) work_on<T, kMaxParts>(plan, task, ring);
    }
  }
}

}  // namespace

void multiply_values_on_hopper(Context& context, const Call& call) {
  const Plan plan{call, list_tiles(context, call, kTileRows, kTileRows)};
  const int64_t tasks = plan.list.most * ceil_div<int64_t>(call.c.cols, kOutputs);
  const dim3 grid = blocks(std::min<int64_t>(tasks, context.gpu.multiprocessors));
  with_half(call.a.dtype, [&]<class T>(T) {
    launch(context, grouped_product_kernel<T>, {grid, groups::kThreads, Ring<T>::bytes(0)}, plan);
  });
}

}  // namespace ferrule::cuda::grouped
