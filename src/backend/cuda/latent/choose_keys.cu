#include "backend/cuda/latent/key_scores.h"
#include "backend/cuda/tiles.cuh"

// A chunk of tokens is scored into scratch, as ranks. Then a block for each token finds the lowest rank that is chosen,
// some bits at a time, and takes all above it and its first ties.
namespace ferrule::cuda {
namespace {

constexpr int64_t kChunkRanks = int64_t{16} << 20;
constexpr int64_t kMaxChunkTokens = 1 << 15;

constexpr int kChoosers = kWarp * kWarp;
constexpr int kDigitBits = 11;
constexpr int kDigits = 1 << kDigitBits;
static_assert(kDigits == 2 * kChoosers);

struct Scan {
  int before;  // the sum over earlier threads
  int total;
};

__device__ Scan scan_block(int value) {
  __shared__ int of_warp[kWarp];
  const int in_warp = scan_lanes(value);
  if (lane_index() == kWarp - 1) of_warp[warp_index()] = in_warp;
  __syncthreads();
  const int warps = scan_lanes(of_warp[lane_index()]);
  const int own_warp = of_warp[warp_index()];
  __syncthreads();
  return {__shfl_sync(kAllLanes, warps, warp_index()) - own_warp + in_warp - value,
          __shfl_sync(kAllLanes, warps, kWarp - 1)};
}

// Shares the ranks from `first` up to `end` among the block, and calls body(pack, index of its first). The last pack is
// filled up with the lowest rank. Coming last, those lose every tie.
template <class Body>
__device__ void for_each_own_pack(const uint32_t* ranks, int first, int end, Body body) {
  constexpr int kLoads = 4;
  constexpr int kStep = kChoosers * kPack;
#pragma unroll 1
  for (first += threadIdx.x * kPack; first < end; first += kLoads * kStep) {
    Pack<uint32_t, kPack> packs[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      if (first + load * kStep < end) packs[load] = read_pack<kPack>(ranks + first + load * kStep);
    }
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int count = end - first - load * kStep;
      if (count <= 0) break;
      if (count < kPack) {
        for (int i = 0; i < kPack; ++i) packs[load][i] = i < count ? packs[load][i] : 0;
      }
      body(packs[load], first + load * kStep);
    }
  }
}

struct Threshold {
  uint32_t rank;
  int ties;  // how many with just that rank are chosen
};

__device__ Threshold find_threshold(const uint32_t* ranks, int seen, int wanted) {
  __shared__ int counts[kDigits];
  __shared__ Threshold narrowed;
  Threshold threshold{0, wanted};
  const int own_digit = kDigits - 1 - 2 * threadIdx.x;
#pragma unroll 1
  for (int unknown = 32; unknown > 0; unknown -= kDigitBits) {
    const int shift = max(unknown - kDigitBits, 0);
    counts[own_digit] = counts[own_digit - 1] = 0;
    __syncthreads();
    for_each_own_pack(ranks, 0, seen, [&](const Pack<uint32_t, kPack>& pack, int) {
      for (int i = 0; i < kPack; ++i) {
        const uint32_t digit = (pack[i] ^ threshold.rank) >> shift;
        if (digit < 1U << (unknown - shift)) atomicAdd(&counts[digit], 1);
      }
    });
    __syncthreads();
    int left = threshold.ties - scan_block(counts[own_digit] + counts[own_digit - 1]).before;
    for (int digit = own_digit; digit >= own_digit - 1; left -= counts[digit--]) {
      if (left > 0 && left <= counts[digit]) narrowed = {threshold.rank | static_cast<uint32_t>(digit) << shift, left};
    }
    __syncthreads();
    threshold = narrowed;
  }
  return threshold;
}

__global__ void __launch_bounds__(kChoosers) choose_kernel(ScoredChunk chunk) {
  begin_kernel();
  const int token = chunk.first_token + blockIdx.x;
  const int seen = int_at(chunk.call.keys.positions, token) + 1;
  const auto wanted = static_cast<int>(chunk.call.chosen.cols);
  int32_t* chosen = at<int32_t>(chunk.call.chosen, token);
  if (seen <= wanted) {
    for (int i = threadIdx.x; i < wanted; i += kChoosers) chosen[i] = i < seen ? i : -1;
    return;
  }
  const uint32_t* ranks = at<uint32_t>(chunk.ranks, blockIdx.x);
  const Threshold threshold = find_threshold(ranks, seen, wanted);
  // A bit for each key of a round, so that a thread can count a whole word of neighbours.
  constexpr int kWordKeys = 64;
  __shared__ uint64_t is_above[kChoosers];
  __shared__ uint64_t is_tie[kChoosers];
  int ties_left = threshold.ties;
  for (int start = 0; start < seen; start += kChoosers * kWordKeys) {
    is_above[threadIdx.x] = is_tie[threadIdx.x] = 0;
    __syncthreads();
    for_each_own_pack(ranks, start, min(seen, start + kChoosers * kWordKeys),
                      [&](const Pack<uint32_t, kPack>& pack, int first) {
                        uint32_t above = 0;
                        uint32_t ties = 0;
                        for (int i = 0; i < kPack; ++i) {
                          if (pack[i] > threshold.rank) above |= 1U << i;
                          if (pack[i] == threshold.rank) ties |= 1U << i;
                        }
                        reinterpret_cast<uint8_t*>(is_above)[(first - start) / kPack] = above;
                        reinterpret_cast<uint8_t*>(is_tie)[(first - start) / kPack] = ties;
                      });
    __syncthreads();
    uint64_t taken = is_above[threadIdx.x];
    uint64_t ties = is_tie[threadIdx.x];
    const Scan tied = scan_block(__popcll(ties));
    for (int left = ties_left - tied.before; left > 0 && ties != 0; --left, ties &= ties - 1) taken |= ties & -ties;
    const Scan places = scan_block(__popcll(taken));
    for (int place = places.before; taken != 0; ++place, taken &= taken - 1) {
      chosen[place] = start + threadIdx.x * kWordKeys + __ffsll(taken) - 1;
    }
    ties_left -= tied.total;
    chosen += places.total;
  }
}

int64_t cols_of_ranks(const kernel::ChooseKeys& call) { return round_up<int64_t>(call.keys.max_context, kPack); }

}  // namespace

size_t scratch_bytes(const kernel::ChooseKeys& call) {
  const int64_t cols = cols_of_ranks(call);
  return std::min(call.q.rows * cols, std::max(kChunkRanks, cols)) * sizeof(uint32_t);
}

void enqueue(Context& context, const kernel::ChooseKeys& call) {
  const int64_t cols = cols_of_ranks(call);
  const int64_t most = std::clamp<int64_t>(kChunkRanks / cols, 1, kMaxChunkTokens);
  const int64_t step = ceil_div(call.q.rows, ceil_div(call.q.rows, most));
  for (int64_t first = 0; first < call.q.rows; first += step) {
    const ScoredChunk chunk{
        call, static_cast<int>(first),
        Tensor{context.scratch.data(), DType::U32}.reshaped(std::min(step, call.q.rows - first), cols)};
    if (call.keys.max_context > call.chosen.cols) score_keys(context, chunk);
    launch(context, choose_kernel, {blocks(chunk.ranks.rows), kChoosers}, chunk);
  }
}

}  // namespace ferrule::cuda
