#pragma once

#include "backend/cuda/recurrent/chunks.cuh"
#include "backend/cuda/recurrent/delta.cuh"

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

static_assert(kDim == kTunedDeltaDim);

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

struct ForwardScratch : ScanScratch<ChunkFactors> {
  ForwardScratch(ScratchParts& scratch, const kernel::GatedDelta& call)
      : ScanScratch(scratch, call.sequences, call.value_heads()) {}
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

// Fills the scratch memory, for all sequences but those that have a state and only one row. `decays` is optional.
void prepare_chunks(Context& context, const kernel::GatedDelta& call, const ForwardScratch& scratch,
                    SpanDecays* decays);
// Writes dq, dk and the SpanTerms, after the scans.
void enqueue_span_gradients(Context& context, const kernel::GatedDeltaBackward& call, const BackwardScratch& scratch);
// Turns the SpanTerms into the remaining gradients.
void enqueue_gate_gradients(Context& context, const kernel::GatedDeltaBackward& call, const BackwardScratch& scratch);

}  // namespace ferrule::cuda
