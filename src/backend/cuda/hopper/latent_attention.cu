#include "backend/cuda/hopper/instructions.cuh"
#include "backend/cuda/latent/latent.cuh"

// Of a block's three groups of four warps, one gathers the keys. The leader scores them, sums one half of the values,
// and hands its weights to the follower, who sums the other half.
namespace ferrule::cuda::latent {
namespace {

constexpr int kGroupThreads = 4 * kWarp;
constexpr int kThreads = 3 * kGroupThreads;
constexpr int kFeederRegisters = 72;
constexpr int kWorkerRegisters = 216;

// A tile has 64 heads or keys, as boxes side by side.
constexpr int kTileRows = 64;
constexpr int kKeyParts = kTileRows / kFragment;
constexpr int kBoxCols = kRowLanes * kPack;
constexpr int kRowBytes = kBoxCols * 2;
constexpr int kBoxBytes = kTileRows * kRowBytes;
constexpr int kTileBytes = kWidth / kBoxCols * kBoxBytes;
constexpr int kStages = 2;
constexpr int kAlignment = 1024;
constexpr int kSharedBytes = (kStages + 1) * kTileBytes + kAlignment;
static_assert(kTileRows == kBlockHeads && kTileRows == kSplitKeys);

struct Signals {
  uint64_t filled[kStages];
  uint64_t emptied[kStages];
  // From each thread of the leader to its like in the follower.
  Pack<uint32_t, 4> weights[kKeyParts][kGroupThreads];
  Floats<2> factors[kGroupThreads];
};

enum Handover : uint8_t { kWritten = 1, kRead = 2 };

struct Ring : RingPlace<kStages> {
  uint32_t queries;
  Signals* signals;

  __device__ uint32_t keys() const { return queries + (stage + 1) * kTileBytes; }
  __device__ Barrier filled() const { return {shared_address(&signals->filled[stage])}; }
  __device__ Barrier emptied() const { return {shared_address(&signals->emptied[stage])}; }
};

constexpr int kPassRows = kGroupThreads / kRowLanes;
constexpr int kPasses = kTileRows / kPassRows;

// The thread's rows start at these offsets, or are zeros where they are negative.
template <class T>
__device__ void fetch_tile(uint32_t tile, const T* source, const int64_t (&offsets)[kPasses], int width) {
  const int pack = threadIdx.x % kRowLanes;
  const uint32_t own = tile + swizzled<kRowBytes>(threadIdx.x / kRowLanes, pack);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
#pragma unroll
    for (int box = 0; box < kWidth / kBoxCols; ++box) {
      const int col = box * kBoxCols + pack * kPack;
      fetch_pack(own + box * kBoxBytes + pass * kPassRows * kRowBytes, source + offsets[pass] + col,
                 offsets[pass] >= 0 && col < width);
    }
  }
}

// The queries land together with the first keys.
template <class T>
__device__ void feed(const Plan& plan, const Piece& piece, Ring ring) {
  const Tensor& rows = plan.call.keys.rows;
  const auto own_row = [](int pass) { return pass * kPassRows + static_cast<int>(threadIdx.x) / kRowLanes; };
  int64_t offsets[kPasses];
  for (int pass = 0; pass < kPasses; ++pass) {
    const int head = piece.first_head + own_row(pass);
    offsets[pass] = head < plan.heads ? head * plan.width : -1;
  }
  fetch_tile(ring.queries, at<T>(plan.call.q, piece.token), offsets, plan.width);
#pragma unroll 1
  for (int key = 0; key < piece.count; key += kTileRows, ring.advance()) {
    int positions[kPasses];
    for (int pass = 0; pass < kPasses; ++pass)
      positions[pass] = piece.keys.position(piece.first_key + key + own_row(pass));
    for (int pass = 0; pass < kPasses; ++pass) {
      offsets[pass] = positions[pass] < 0 ? -1 : piece.keys.row_at(positions[pass]) * rows.stride;
    }
    ring.emptied().wait(ring.lap ^ 1);
    fetch_tile(ring.keys(), at<T>(rows, 0), offsets, plan.width);
    ring.filled().arrive_after_fetches();
  }
  finish_fetches();
}

// Then gives the stage back.
template <class T>
__device__ void add_values(HalfState& state, const Left (&weights)[kKeyParts], const Ring& ring, int side) {
  constexpr int kProductParts = 2 * kBoxCols / kFragment;
  auto& quarters = reinterpret_cast<Sums(&)[2][kProductParts]>(state.out);
  const uint64_t values = describe(ring.keys() + side * kValues / 2 / kBoxCols * kBoxBytes, kRowBytes, kBoxBytes);
  state.fade_out();
  begin_products(state.out);
#pragma unroll
  for (int n = 0; n < kKeyParts; ++n) {
#pragma unroll
    for (int quarter = 0; quarter < 2; ++quarter) {
      multiply_add<T, true>(quarters[quarter], weights[n],
                            moved(values, quarter * 2 * kBoxBytes + n * kFragment * kRowBytes));
    }
  }
  commit_products();
  await_products<0>(state.out);
  if (lane_index() == 0) ring.emptied().arrive();
}

template <class T>
__device__ void score(Sums (&scores)[kKeyParts], const Ring& ring) {
  const uint64_t left = describe(ring.queries, kRowBytes, 0);
  const uint64_t right = describe(ring.keys(), kRowBytes, 0);
  begin_products(scores);
  multiply<T>(scores, left, right);
#pragma unroll
  for (int k = kFragment; k < kWidth; k += kFragment) {
    const int bytes = k / kBoxCols * kBoxBytes + k % kBoxCols * 2;
    multiply_add<T, false>(scores, moved(left, bytes), moved(right, bytes));
  }
  commit_products();
  await_products<0>(scores);
}

// With each tile's weights it hands over how far the earlier sums fade, and at the end the divisors.
template <class T>
__device__ void lead(const Plan& plan, const Piece& piece, Ring ring, HalfState& state) {
  const int own = threadIdx.x % kGroupThreads;
  const WarpRanges ranges = piece.ranges();
#pragma unroll 1
  for (int key = 0; key < piece.count; key += kTileRows, ring.advance()) {
    Sums scores[kKeyParts];
    ring.filled().wait(ring.lap);
    score<T>(scores, ring);
    state.weigh(scores, key, ranges, plan.call.scale);
    Left weights[kKeyParts];
    if (key > 0) sync_threads_at(kRead, 2 * kGroupThreads);
#pragma unroll
    for (int n = 0; n < kKeyParts; ++n) {
      weights[n] = scores[n].template rounded<T>();
      for (int i = 0; i < 4; ++i) ring.signals->weights[n][own][i] = weights[n].pairs[i];
    }
    ring.signals->factors[own] = {state.fade[0], state.fade[1]};
    arrive_at(kWritten, 2 * kGroupThreads);
    add_values<T>(state, weights, ring, 0);
  }
  sync_threads_at(kRead, 2 * kGroupThreads);
  ring.signals->factors[own] = {state.divisor[0], state.divisor[1]};
  arrive_at(kWritten, 2 * kGroupThreads);
}

template <class T>
__device__ void follow(const Piece& piece, Ring ring, HalfState& state) {
  const int own = threadIdx.x % kGroupThreads;
#pragma unroll 1
  for (int key = 0; key < piece.count; key += kTileRows, ring.advance()) {
    ring.filled().wait(ring.lap);
    sync_threads_at(kWritten, 2 * kGroupThreads);
    Left weights[kKeyParts];
#pragma unroll
    for (int n = 0; n < kKeyParts; ++n) {
      for (int i = 0; i < 4; ++i) weights[n].pairs[i] = ring.signals->weights[n][own][i];
    }
    for (int half = 0; half < 2; ++half) state.fade[half] = ring.signals->factors[own][half];
    arrive_at(kRead, 2 * kGroupThreads);
    add_values<T>(state, weights, ring, 1);
  }
  sync_threads_at(kWritten, 2 * kGroupThreads);
  for (int half = 0; half < 2; ++half) state.divisor[half] = ring.signals->factors[own][half];
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) group_latent_attention_kernel(const __grid_constant__ Plan plan) {
  __shared__ Signals signals;
  const Ring ring{{}, round_up<uint32_t>(shared_address(&shared_as<char>()), kAlignment), &signals};
  if (threadIdx.x < kStages) {
    const Ring own{{static_cast<int>(threadIdx.x)}, ring.queries, &signals};
    own.filled().initialize(kGroupThreads);
    own.emptied().initialize(2 * kGroupThreads / kWarp);
  }
  __syncthreads();
  begin_kernel();
  const Piece piece(plan);
  if (piece.count <= 0) return;
  // The shuffle tells the compiler that all lanes agree.
  const int group = __shfl_sync(kAllLanes, threadIdx.x / kGroupThreads, 0);
  if (group == 0) {
    give_up_registers<kFeederRegisters>();
    feed<T>(plan, piece, ring);
  } else {
    claim_registers<kWorkerRegisters>();
    HalfState state;
    group == 1 ? lead<T>(plan, piece, ring, state) : follow<T>(piece, ring, state);
    piece.write<T>(plan, state, warp_index() % 4 * kFragment, group - 1);
  }
}

}  // namespace

void attend_on_hopper(Context& context, const Plan& plan, dim3 grid) {
  with_half(plan.call.q.dtype, [&]<class T>(T) {
    launch(context, group_latent_attention_kernel<T>, {grid, kThreads, kSharedBytes}, plan);
  });
}

}  // namespace ferrule::cuda::latent
