#include "backend/cuda/recurrent/chunk_scan.cuh"
#include "backend/cuda/recurrent/delta_chunks.cuh"

// Gated DeltaNet's scans over chunks. A team scans half a head.
namespace ferrule::cuda {
namespace {

struct Form {
  using Factors = ChunkFactors;
  static constexpr int kHeadDim = kDim;
  static constexpr int kCols = kDim / 2;
};

template <class T>
using Stage = ChunkStage<Form, T>;

// Moves the state past a chunk, and replaces V with the output or with U.
template <bool WantsOutput, class T>
__device__ void advance(State& state, Stage<T>& stage, int col) {
  const ChunkFactors& factors = stage.factors;
  Columns recalled;
  Columns out;
  read_and_decay<T>(state, factors.carry, [&](int i, const Left& fragment) {
#pragma unroll
    for (int n = 0; n < kChunkFragments; ++n) {
      multiply_add<T>(recalled[n], fragment, stage.k.right(n * kFragment, i * kFragment));
      if (WantsOutput) multiply_add<T>(out[n], fragment, stage.q.right(n * kFragment, i * kFragment));
    }
  });
  Columns u;
#pragma unroll
  for (int m = 0; m < kChunkFragments; ++m) {
    Sums error = unpacked<T>(stage.values.left_transposed(m * kFragment, col));
    const Sums known = scaled_cols(recalled[m], factors.key_read + m * kFragment);
#pragma unroll
    for (int i = 0; i < Sums::kCount; ++i) error[i] -= known[i];
#pragma unroll
    for (int n = m; n < kChunkFragments; ++n)
      multiply_add<T>(u[n], error.rounded<T>(), as_right(factors.solve.left(n, m)));
  }
  __syncwarp();
#pragma unroll
  for (int n = 0; n < kChunkFragments; ++n) {
    add_to_state(state, scaled_cols(u[n], factors.write + n * kFragment).template rounded<T>(), stage.k, n);
    if (WantsOutput) {
      out[n] = scaled_cols(out[n], factors.query_read + n * kFragment);
#pragma unroll
      for (int m = 0; m <= n; ++m) multiply_add<T>(out[n], u[m].rounded<T>(), as_right(factors.mix.left(n, m)));
    }
    put_transposed(stage, n, col, (WantsOutput ? out : u)[n].template rounded<T>());
  }
}

// Moves the state's gradient back over a chunk, and replaces the output's gradient with that of V:
//
//   dV = solve' (mix' dout + write * K dS)
//   dS <- carry * dS + Q' (read * dout) - K' (read * dV)
template <class T>
__device__ void retreat(State& dstate, Stage<T>& stage, int col) {
  const ChunkFactors& factors = stage.factors;
  Columns du;
  read_and_decay<T>(dstate, factors.carry, [&](int i, const Left& fragment) {
#pragma unroll
    for (int n = 0; n < kChunkFragments; ++n)
      multiply_add<T>(du[n], fragment, stage.k.right(n * kFragment, i * kFragment));
  });
#pragma unroll
  for (int n = 0; n < kChunkFragments; ++n) {
    const Left dout = stage.values.left_transposed(n * kFragment, col);
    add_to_state(dstate, scaled_cols(unpacked<T>(dout), factors.query_read + n * kFragment).template rounded<T>(),
                 stage.q, n);
    du[n] = scaled_cols(du[n], factors.write + n * kFragment);
#pragma unroll
    for (int m = 0; m <= n; ++m) multiply_add<T>(du[m], dout, factors.mix.right_transposed(n, m));
  }
  Columns dv;
#pragma unroll
  for (int n = 0; n < kChunkFragments; ++n) {
#pragma unroll
    for (int m = 0; m <= n; ++m) multiply_add<T>(dv[m], du[n].rounded<T>(), factors.solve.right_transposed(n, m));
  }
  __syncwarp();
#pragma unroll
  for (int n = 0; n < kChunkFragments; ++n) {
    Sums removed = scaled_cols(dv[n], factors.key_read + n * kFragment);
#pragma unroll
    for (float& value : removed.values) value = -value;
    add_to_state(dstate, removed.rounded<T>(), stage.k, n);
    put_transposed(stage, n, col, dv[n].rounded<T>());
  }
}

template <class T>
__global__ void __launch_bounds__(kScanThreads<Form>, 1)
    delta_scan_kernel(kernel::GatedDelta call, ScanPlan<Form> plan) {
  begin_kernel();
  scan_sequences<T>(plan, call.sequences, call.v, call.out,
                    [](State& state, Stage<T>& stage, int col) { advance<true>(state, stage, col); });
}

template <class T>
__global__ void __launch_bounds__(kScanThreads<Form>, 1)
    delta_backward_scans_kernel(kernel::GatedDeltaBackward call, BackwardScratch scratch, ScanPlan<Form> plan) {
  begin_kernel();
  scan_both_ways<T, /*KeepsResult=*/true>(
      plan, {call.forward.v, scratch.u, scratch.states}, {call.dout, call.dv, scratch.dstates},
      [](State& state, Stage<T>& stage, int col) { advance<false>(state, stage, col); },
      [](State& dstate, Stage<T>& stage, int col) { retreat(dstate, stage, col); });
}

ScanPlan<Form> plan_of(const Gpu& gpu, const kernel::GatedDelta& call, const ForwardScratch& scratch) {
  return {call.q, call.k, scratch, static_cast<int>(call.value_heads()), group_of(call), stages_for(gpu)};
}

}  // namespace

size_t chunked_delta_bytes(const kernel::GatedDelta& call) {
  ScratchParts parts;
  const ForwardScratch scratch(parts, call);
  return parts.bytes();
}

void enqueue_chunked_delta(Context& context, const kernel::GatedDelta& call) {
  ScratchParts parts(context.scratch.data());
  const ForwardScratch scratch(parts, call);
  prepare_chunks(context, call, scratch, nullptr);
  with_half(call.v.dtype, [&]<class T>(T) {
    launch(context, delta_scan_kernel<T>, scan_grid<Form>(context.gpu), call, plan_of(context.gpu, call, scratch));
  });
}

size_t chunked_delta_bytes(const kernel::GatedDeltaBackward& call) {
  ScratchParts parts;
  const BackwardScratch scratch(parts, call.forward);
  return parts.bytes();
}

void enqueue_chunked_delta(Context& context, const kernel::GatedDeltaBackward& call) {
  const kernel::GatedDelta& forward = call.forward;
  ScratchParts parts(context.scratch.data());
  const BackwardScratch scratch(parts, forward);
  prepare_chunks(context, forward, scratch.forward, scratch.decays);
  with_half(forward.v.dtype, [&]<class T>(T) {
    launch(context, delta_backward_scans_kernel<T>, scan_grid<Form>(context.gpu), call, scratch,
           plan_of(context.gpu, forward, scratch.forward));
  });
  enqueue_span_gradients(context, call, scratch);
  enqueue_gate_gradients(context, call, scratch);
}

}  // namespace ferrule::cuda
