#pragma once

#include "backend/cuda/recurrent/chunks.cuh"
#include "backend/cuda/recurrent/ssd.h"

// Mamba-2's selective scan in chunks on tensor cores, for 16-bit types and states of 128.
//
// X, B and C are a chunk's rows, and S is the state before it. D[i][j] is the decay from after token j to after token
// i. `read` is the decay from before the chunk to after each token, `write` each token's step times the decay from
// after it to the chunk's end, and `carry` the decay of the whole chunk. With * for elementwise products and scaled
// rows:
//
//   mix = (D * C B') diag(step) + skip I, on and below the diagonal
//   out = read * C S + mix X            dX = write * B dS + mix' dout
//   S <- carry * S + B' (write * X)     dS <- carry * dS + C' (read * dout)
//
// The start of a packed sequence is a decay of 0, so chunks need not follow the sequences. The first line needs no
// state, and is computed for all chunks at once. The others are a scan in each direction (ssd_scan.cu). The backward
// call runs both side by side, and saves the state and its gradient for each span. Then the spans are independent
// (ssd_gradients.cu).
namespace ferrule::cuda {

static_assert(kDim == kTunedStateDim);

// Calls `body` with a value of the type, and the size of a head as a constant.
template <class Body>
void with_ssd_instance(const kernel::SelectiveScan& call, Body body) {
  with_half(call.x.dtype, [&](auto type) {
    call.head_dim() == kNarrowSsdHead ? body(type, std::integral_constant<int, kNarrowSsdHead>{})
                                      : body(type, std::integral_constant<int, kWideSsdHead>{});
  });
}

// What the scans need of one chunk and head.
struct SsdFactors {
  Triangle<false> mix;
  float read[kChunk];
  float write[kChunk];
  float carry;
};

// Of one span and head. Here the writes do not include the steps.
struct SsdDecays : SpanDecays {
  float steps[kSpan];
};

// Half of a block's warps compute dC, and the others dB.
constexpr int kSsdGradientWarps = 2 * kSpan / kFragment;

// What one span and head gives to the gradients of dt and skip. A term is a path from a token's write to a read.
struct SsdTerms {
  float reached[kSpan];  // the terms that reach this token from earlier ones
  // Those that leave it for itself, for a later one in the span, and for after the span, all without its step.
  float own[kSpan];
  float left[kSpan];
  float written[kSpan];
  float dskip[kSpan];
  float carried[kSsdGradientWarps];  // each warp's share of the terms that cross the whole span, before their decay
};

struct SsdBackwardScratch {
  ScanScratch<SsdFactors> forward;
  int64_t spans;
  StateStrip* states;   // before each span: [spans, heads, the strips of a head]
  StateStrip* dstates;  // the gradient of the state after each span, likewise
  SsdDecays* decays;    // [spans, heads], as are the terms
  SsdTerms* terms;
  DecayGradientParts parts;
  HeadGradientParts dskip;

  SsdBackwardScratch(ScratchParts& scratch, const kernel::SelectiveScan& call)
      : forward(scratch, call.sequences, call.heads()),
        spans(ceil_div<int64_t>(call.x.rows, kSpan)),
        states(scratch.take<StateStrip>(spans * call.x.cols / kFragment)),
        dstates(scratch.take<StateStrip>(spans * call.x.cols / kFragment)),
        decays(scratch.take<SsdDecays>(spans * call.heads())),
        terms(scratch.take<SsdTerms>(spans * call.heads())),
        parts(scratch, spans, call.heads()),
        dskip(scratch, spans, call.heads()) {}
};

// Writes all gradients but dx, after the scans.
void enqueue_ssd_gradients(Context& context, const kernel::SelectiveScanBackward& call,
                           const SsdBackwardScratch& scratch);

}  // namespace ferrule::cuda
