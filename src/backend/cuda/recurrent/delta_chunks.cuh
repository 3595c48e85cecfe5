#pragma once

#include "backend/cuda/recurrent/delta.cuh"
#include "backend/cuda/recurrent/quick_math.cuh"
#include "backend/cuda/tiles.cuh"

// Gated DeltaNet in chunks on tensor cores (the chunkwise form of the delta rule), for 16-bit types and heads of 128.
//
// Q and K are a chunk's normalized queries and keys, and S is the state before it. D[i][j] is the decay from after
// token j to after token i. `read` is the decay from before the chunk to after each token, `write` that from after each
// token to the chunk's end, and `carry` that of the whole chunk. With * for elementwise products and scaled rows:
//
//   solve = inverse(I + beta * D * K K', below the diagonal) diag(beta)
//   mix = D * Q K', on and below the diagonal
//   U = solve (V - read * K S)
//   out = read * Q S + mix U
//   S <- carry * S + K' (write * U)
//
// The start of a packed sequence is a decay of 0, so chunks need not follow the sequences. The first two lines need no
// state, and are computed for all chunks at once (delta_prepare.cu). The others are a scan (delta_scan.cu).
//
// The gradient of the state has a scan of the same form, in reverse, which also gives that of V. The backward call runs
// both scans side by side, and saves U, and for each span of two chunks the state and its gradient. Then the spans are
// independent (delta_gradients.cu, delta_gates.cu).
namespace ferrule::cuda {

constexpr int kDim = kTunedDeltaDim;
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

// What the scans need of one chunk and value head. They multiply by q and k as they are, so the factors here include
// the inverse norms.
struct ChunkFactors {
  Triangle<true> solve;
  Triangle<false> mix;
  float key_read[kChunk];
  float query_read[kChunk];
  float write[kChunk];
  float carry;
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

struct ForwardScratch {
  int64_t chunks;
  ChunkFactors* factors;  // [chunks, value heads]
  Runs runs;
  int* claimed;  // counts the scans that were taken from the queue

  ForwardScratch(ScratchParts& scratch, const kernel::GatedDelta& call)
      : chunks(piece_count<kChunk>(call.sequences)),
        factors(scratch.take<ChunkFactors>(chunks * call.value_heads())),
        runs{scratch.take<int>(1), scratch.take<int>(chunks + 1)},
        claimed(scratch.take<int>(1)) {}
};

// The decays of one span and value head.
struct alignas(16) SpanDecays {
  float log2_decay[kSpan];  // as in DecaySum, from the span's first token
  int start[kSpan];
  float read[kSpan];
  float write[kSpan];
};

// What one span and value head gives to the gradients of a and b. A term is a path from a token's write to a later
// read.
struct SpanTerms {
  float net[kSpan];      // the terms that reach this token, less those that leave it for a later one in the span
  float written[kSpan];  // those that leave it for after the span
  float dv_u[kSpan];     // the diagonal of dV U'
  float carried;         // the terms that cross the whole span, before their decay
};

struct BackwardScratch {
  ForwardScratch forward;
  int64_t spans;
  StateStrip* states;   // before each span: [spans, value heads, kDimFragments]
  StateStrip* dstates;  // the gradient of the state after each span, likewise
  Tensor u;             // like v
  SpanDecays* decays;   // [spans, value heads], as are the terms
  SpanTerms* terms;
  DecayGradientParts parts;

  BackwardScratch(ScratchParts& scratch, const kernel::GatedDelta& call)
      : forward(scratch, call),
        spans(ceil_div<int64_t>(call.v.rows, kSpan)),
        states(scratch.take<StateStrip>(spans * call.value_heads() * kDimFragments)),
        dstates(scratch.take<StateStrip>(spans * call.value_heads() * kDimFragments)),
        u(scratch.take_matrix(call.v.rows, call.v.cols, call.v.dtype)),
        decays(scratch.take<SpanDecays>(spans * call.value_heads())),
        terms(scratch.take<SpanTerms>(spans * call.value_heads())),
        parts(scratch, spans, call.value_heads()) {}
};

// The decay up to a token, for 32 tokens that each have a lane.
struct DecaySum {
  float log2_decay;  // since the first token, or since `start`
  int start;         // the last token up to this one that starts a sequence, or -1

  // Lanes past `rows` get no decay of their own.
  template <class T>
  __device__ static DecaySum of(const kernel::GatedDelta& call, int head, int first, int rows) {
    // A smaller decay is as good as 0, and would only cost the differences of these sums their precision.
    constexpr float kLeastLog2 = -40;

    const int lane = lane_index();
    const bool present = lane < rows;
    const float a = present ? load<T, 1>(call.a, first + lane, head)[0] : 0;
    const bool starts = present && int_at(call.sequences.positions, first + lane) == 0;
    const float own = DecayRule(call, head).log_decay(a) * kLog2E;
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

// Fills the scratch memory, for all sequences but those that have a state and only one row. `decays` is optional.
void prepare_chunks(Context& context, const kernel::GatedDelta& call, const ForwardScratch& scratch,
                    SpanDecays* decays);
// Writes dq, dk and the SpanTerms, after the scans.
void enqueue_span_gradients(Context& context, const kernel::GatedDeltaBackward& call, const BackwardScratch& scratch);
// Turns the SpanTerms into the remaining gradients.
void enqueue_gate_gradients(Context& context, const kernel::GatedDeltaBackward& call, const BackwardScratch& scratch);

}  // namespace ferrule::cuda
