#pragma once

#include "backend/cuda/attention/attention.cuh"
#include "backend/cuda/hopper/ring.cuh"

// A block has no room for heads of 512. So the two blocks of a cluster take the same tasks, each with half of every
// head's columns, and add up their partial scores through distributed shared memory.
namespace ferrule::cuda::groups {

// The blocks that share a task, and the columns of a padded head that each has.
__host__ __device__ constexpr int team_blocks(int64_t head_dim) { return is_sliced(head_dim) ? 2 : 1; }
__host__ __device__ constexpr int block_cols(int padded_dim) { return padded_dim / team_blocks(padded_dim); }

template <int Dim>
__device__ int first_block_col() {
  return blockIdx.x % team_blocks(Dim) * block_cols(Dim);
}

// Teams take their tasks forwards and backwards in turn, which evens out work that falls from task to task.
template <int Dim>
__device__ int task_in_turn(int turn) {
  const int teams = gridDim.x / team_blocks(Dim);
  const int team = blockIdx.x / team_blocks(Dim);
  return turn * teams + (turn % 2 == 0 ? team : teams - 1 - team);
}

// A worker warp's link to the same warp of the other block. With whole heads it does nothing.
template <int Dim>
class OtherHalf {
  static constexpr bool kExists = is_sliced(Dim);
  static constexpr int kPartBytes = kWarp * sizeof(Floats<4>);
  // The other warp's sums land in this warp's passage, and go on in as much spare memory.
  static constexpr int kPassageParts = kFragment * kRowBytes / kPartBytes;

 public:
  static constexpr int kSpareBytes = kExists ? kWorkerWarps * kPassageParts * kPartBytes : 0;

  // For persistent blocks that have `ring_bytes` of shared memory for themselves.
  static Grid grid(const Context& context, int64_t tasks, int ring_bytes) {
    const int64_t teams = std::min<int64_t>(tasks, context.gpu.multiprocessors / team_blocks(Dim));
    return {blocks(teams * team_blocks(Dim)), kThreads, static_cast<size_t>(ring_bytes + kSpareBytes), kExists ? 2 : 0};
  }

  // The whole block calls these two, first and last.
  __device__ static void connect() {
    if constexpr (kExists) {
      if (threadIdx.x < kWorkerWarps) {
        signal(threadIdx.x, kFilled).initialize(1);
        signal(threadIdx.x, kRead).initialize(1);
        signal(threadIdx.x, kMet).initialize(2);
      }
      sync_cluster();
    }
  }
  __device__ static void disconnect() {
    if constexpr (kExists) sync_cluster();
  }

  __device__ OtherHalf(int warp, uint32_t passage, uint32_t spare)
      : warp_(warp),
        passage_(passage + lane_index() * sizeof(Floats<4>)),
        to_spare_(spare + warp * kPassageParts * kPartBytes - passage) {}

  // Adds the other warp's products to this one's. Both get the same bits.
  template <int Parts, class... More>
  __device__ void add_up(Sums (&products)[Parts], More&... more) {
    if constexpr (kExists) {
      constexpr int kParts = 2 * Parts * (1 + sizeof...(More));
      static_assert(kParts <= 2 * kPassageParts);
      Sums* const lists[] = {products, more...};
      const auto values = [&](int part) { return lists[part / 2 / Parts][part / 2 % Parts].values + part % 2 * 4; };
      const Barrier filled = signal(warp_, kFilled);
      if (lane_index() == 0) filled.arrive_expecting(kParts * kPartBytes);
      signal(warp_, kRead).wait(lap_ ^ 1);
      const uint32_t across = in_other_block(passage_) - passage_;
#pragma unroll
      for (int part = 0; part < kParts; ++part) send(place(part) + across, values(part), filled.address + across);
      filled.wait(lap_);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const auto other = reinterpret_cast<const Floats<4>&>(pack_at(place(part)));
        for (int i = 0; i < 4; ++i) values(part)[i] += other[i];
      }
      __syncwarp();
      if (lane_index() == 0) signal(warp_, kRead).arrive_in_block(other_block());
      lap_ ^= 1;
    }
  }

  // After a task's results have left through the passage, which the next task's sums must not overwrite before.
  __device__ void meet(int turn) const {
    if constexpr (kExists) {
      const Barrier met = signal(warp_, kMet);
      __syncwarp();
      if (lane_index() == 0) {
        met.arrive();
        met.arrive_in_block(other_block());
      }
      met.wait(turn % 2);
    }
  }

 private:
  enum Signal : uint8_t { kFilled, kRead, kMet, kSignals };

  __device__ static Barrier signal(int warp, Signal which) {
    __shared__ uint64_t signals[kWorkerWarps][kSignals];
    return {shared_address(&signals[warp][which])};
  }

  __device__ static int other_block() { return 1 - blockIdx.x % 2; }

  __device__ static uint32_t in_other_block(uint32_t address) {
    uint32_t remote = 0;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(other_block()));
    return remote;
  }

  __device__ static void send(uint32_t target, const float* values, uint32_t barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(target),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(barrier)
        : "memory");
  }

  __device__ uint32_t place(int part) const {
    return passage_ + (part < kPassageParts ? 0 : to_spare_) + part % kPassageParts * kPartBytes;
  }

  int warp_;
  uint32_t passage_;  // the lane's place in it
  uint32_t to_spare_;
  uint32_t lap_ = 0;
};

}  // namespace ferrule::cuda::groups
