#pragma once

#include "backend/cuda/recurrent/decay.cuh"
#include "backend/cuda/recurrent/quick_math.cuh"
#include "backend/cuda/tiles.cuh"

// What the chunked forms of Gated DeltaNet (delta_chunks.cuh) and of Mamba-2 (ssd_chunks.cuh) share. Two chunks make a
// span, for each of which a backward call saves the state and its gradient.
namespace ferrule::cuda {

constexpr int kDim = 128;  // the rows of a head's state
constexpr int kDimFragments = kDim / kFragment;
constexpr int kChunk = kWarp;
constexpr int kChunkFragments = kChunk / kFragment;
constexpr int kSpan = 2 * kChunk;

// Both factors of a product hold the same four quarters of 8 x 8, in different orders.
__device__ inline Right as_right(const Left& left) {
  return {left.pairs[0], left.pairs[2], left.pairs[1], left.pairs[3]};
}

// Reads four quarters from shared memory, each perhaps transposed. Lane i names row i % 8 of quarter i / 8.
template <class Factor, bool Transposed>
__device__ Factor read_quarters(const void* row) {
  Factor factor;
  uint32_t* out = factor.pairs;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return factor;
}

// The reverse of Sums::rounded().
template <class T>
__device__ Sums unpacked(const Left& left) {
  Sums sums;
#pragma unroll
  for (int i = 0; i < Sums::kCount; ++i) sums[i] = half_of<T>(left.pairs[i / 2], i % 2);
  return sums;
}

// The same as warp_index(), but the compiler knows that it is the same in all lanes.
__device__ inline int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

// How many buffers take turns in a kernel's pipeline. Consumer GPUs have shared memory for two.
constexpr int kDeepStages = 3;
inline int stages_for(const Gpu& gpu) { return gpu.hopper ? kDeepStages : 2; }

// Waits for this thread's fetches of the next stage, when it has committed those of stages - 1.
__device__ inline void await_own_stage(int stages) {
  stages == kDeepStages ? await_own_fetches<kDeepStages - 2>() : await_own_fetches<0>();
}

// `Threads`, of which this is number `thread`, start to copy a struct to shared memory.
template <int Threads, class Struct>
__device__ void fetch_struct(Struct& target, const Struct* source, int thread = threadIdx.x) {
  constexpr int kPacks = sizeof(Struct) / sizeof(uint4);
#pragma unroll
  for (int first = 0; first < kPacks; first += Threads) {
    const int pack = first + thread;
    if (first + Threads > kPacks && pack >= kPacks) break;
    fetch_pack(shared_address(&target) + pack * sizeof(uint4), reinterpret_cast<const uint4*>(source) + pack, true);
  }
}

// A lower triangular matrix over a chunk's tokens, as its quarters on and below the diagonal. With `ByColumns` each
// quarter is stored transposed.
template <bool ByColumns>
struct Triangle {
  static constexpr int kSide = kChunk / 8;
  uint4 lines[kSide * (kSide + 1) / 2][8];

  __device__ static int quarter(int row, int col) { return row * (row + 1) / 2 + col; }

  // Fragment (row, col), where col <= row, and its transpose.
  __device__ Left left(int row, int col) const { return read<Left, ByColumns>(row, col); }
  __device__ Right right_transposed(int row, int col) const { return read<Right, !ByColumns>(row, col); }

 private:
  template <class Factor, bool Transposed>
  __device__ Factor read(int row, int col) const {
    const int lane = lane_index();
    // On the diagonal the third quarter does not exist, and another is read in its place.
    auto factor =
        read_quarters<Factor, Transposed>(&lines[quarter(2 * row + lane / 8 % 2, 2 * col + lane / 16)][lane % 8]);
    if (row == col) factor.pairs[2] = 0;
    return factor;
  }
};

// A warp's 16 columns of a state or of its gradient, transposed and rounded: the registers of each fragment in turn.
struct alignas(16) StateStrip {
  uint32_t pairs[kDimFragments][4][kWarp];
};

// Packed sequences are scanned in independent runs. A run begins at the first sequence start in each chunk that has
// one.
struct Runs {
  int* count;
  int* begins;  // and then the number of tokens
};

// By one warp.
__device__ inline void list_runs(const Tensor& positions, const Runs& runs) {
  const int tokens = static_cast<int>(positions.cols);
  int count = 0;
  for (int warp_first = 0; warp_first < tokens; warp_first += kWarp * kChunk) {
    const int first = warp_first + lane_index() * kChunk;
    const int end = min(first + kChunk, tokens);
    int begin = end;
    while (begin > first) {
      const int earlier = begin - 1 - int_at(positions, begin - 1);
      if (earlier < first) break;
      begin = earlier;
    }
    const uint32_t found = __ballot_sync(kAllLanes, begin < end);
    if (begin < end) runs.begins[count + __popc(found & ((1U << lane_index()) - 1))] = begin;
    count += __popc(found);
  }
  if (lane_index() != 0) return;
  runs.begins[count] = tokens;
  *runs.count = count;
}

// What a call's first kernel leaves for its scans.
template <class Factors>
struct ScanScratch {
  int64_t chunks;
  Factors* factors;  // [chunks, heads]
  Runs runs;
  int* claimed;  // counts the scans that were taken from the queue

  ScanScratch(ScratchParts& scratch, const kernel::Recurrence& sequences, int64_t heads)
      : chunks(piece_count<kChunk>(sequences)),
        factors(scratch.take<Factors>(chunks * heads)),
        runs{scratch.take<int>(1), scratch.take<int>(chunks + 1)},
        claimed(scratch.take<int>(1)) {}

  // By one block.
  __device__ void set_up_queue(const kernel::Recurrence& sequences) const {
    if (threadIdx.x == 0) *claimed = 0;
    if (warp_index() == 0 && !has_states(sequences)) list_runs(sequences.positions, runs);
  }
};

// The decays of one span and head.
struct alignas(16) SpanDecays {
  float log2_decay[kSpan];  // as in DecaySum, from the span's first token
  int start[kSpan];
  float read[kSpan];
  float write[kSpan];
};

// A head's column of a chunk's rows, with a lane for each. It is 0 past `rows`.
template <class T>
__device__ float input_of_lane(const Tensor& tensor, int head, int first, int rows) {
  return lane_index() < rows ? load<T, 1>(tensor, first + lane_index(), head)[0] : 0;
}

// The decay up to a token, for 32 tokens that each have a lane.
struct DecaySum {
  float log2_decay;  // since the first token, or since `start`
  int start;         // the last token up to this one that starts a sequence, or -1

  // Lanes past `rows` get no decay of their own.
  __device__ static DecaySum of(float log_decay, const Tensor& positions, int first, int rows) {
    // A smaller decay is as good as 0, and would only cost the differences of these sums their precision.
    constexpr float kLeastLog2 = -40;

    const int lane = lane_index();
    const bool present = lane < rows;
    const bool starts = present && int_at(positions, first + lane) == 0;
    const float own = log_decay * kLog2E;
    DecaySum sum{.log2_decay = !present || starts ? 0
                               : own < kLeastLog2 ? kLeastLog2
                                                  : own,
                 .start = kWarp - 1 - __clz(__ballot_sync(kAllLanes, starts) & kAllLanes >> (kWarp - 1 - lane))};
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float before = __shfl_up_sync(kAllLanes, sum.log2_decay, distance);
      if (lane - distance >= max(sum.start, 0)) sum.log2_decay += before;
    }
    return sum;
  }

  __device__ DecaySum of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, log2_decay, lane), __shfl_sync(kAllLanes, start, lane)};
  }

  __device__ float since_beginning() const { return start < 0 ? quick_exp2(log2_decay) : 0; }
  // From after an earlier token, or this one.
  __device__ float since(int token, float its_log2_decay) const {
    return token >= start ? quick_exp2(log2_decay - its_log2_decay) : 0;
  }
};

// From the sums of a span's two chunks.
__device__ inline void put_span_decays(SpanDecays& decays, const DecaySum& early, const DecaySum& own) {
  const DecaySum middle = early.of_lane(kWarp - 1);
  const DecaySum late = own.start < 0 ? DecaySum{middle.log2_decay + own.log2_decay, middle.start}
                                      : DecaySum{own.log2_decay, own.start + kChunk};
  const DecaySum last = late.of_lane(kWarp - 1);
  const auto put = [&](int token, const DecaySum& sum) {
    decays.log2_decay[token] = sum.log2_decay;
    decays.start[token] = sum.start;
    decays.read[token] = sum.since_beginning();
    decays.write[token] = last.since(token, sum.log2_decay);
  };
  put(lane_index(), early);
  put(kChunk + lane_index(), late);
}

// The gradients of a span's log decays, with two tokens in each lane. A term is a path from a token's write to a later
// read, and the gradient is the sum of the terms that pass a token. `net` has those that reach a token less those that
// leave it for a later one in the span, `written` those that leave it for after the span, and `carried` those that
// cross the whole span.
//
// The shorter formula, a running sum of out . dout - v . dv, would subtract rounded numbers that are far larger than
// the result where the decay is strong.
__device__ inline Floats<2> log_decay_gradients(const float (&net)[2], const float (&written)[2], const int (&start)[2],
                                                float carried) {
  const int lane = lane_index();
  // Sums of `net` from a token to the end of its sequence, and of `written` up to a token.
  float from_first = net[0] + (start[1] == start[0] ? net[1] : 0);
  float through_second = written[0] + written[1];
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const float after = __shfl_down_sync(kAllLanes, from_first, distance);
    const bool same = __shfl_down_sync(kAllLanes, start[0], distance) == start[0];
    const float before = __shfl_up_sync(kAllLanes, through_second, distance);
    if (lane + distance < kWarp && same) from_first += after;
    if (lane >= distance) through_second += before;
  }
  const float next = __shfl_down_sync(kAllLanes, from_first, 1);
  const bool continues = __shfl_down_sync(kAllLanes, start[0], 1) == start[1] && lane + 1 < kWarp;
  const float previous = __shfl_up_sync(kAllLanes, through_second, 1);
  const float passing = carried + (lane > 0 ? previous : 0);
  return {start[0] == 2 * lane ? 0 : passing + from_first,
          start[1] == 2 * lane + 1 ? 0 : passing + written[0] + net[1] + (continues ? next : 0)};
}

}  // namespace ferrule::cuda
