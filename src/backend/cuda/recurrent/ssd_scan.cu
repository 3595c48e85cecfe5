#include "backend/cuda/recurrent/chunk_scan.cuh"
#include "backend/cuda/recurrent/ssd_chunks.cuh"

// Mamba-2's scans over chunks, and the factors that they need. A team scans a whole head.
namespace ferrule::cuda {
namespace {

constexpr int kPreparingWarps = 4;
constexpr int kPreparingThreads = kPreparingWarps * kWarp;

using Grams = Sums[kChunkFragments][kChunkFragments];  // C B', on and below the diagonal

template <class T>
__device__ void put_factors(SsdFactors& factors, const Grams& grams, const DecaySum& decay, float step, float skip) {
  const int lane = lane_index();
  const DecaySum last = decay.of_lane(kWarp - 1);
  factors.read[lane] = decay.since_beginning();
  factors.write[lane] = last.since(lane, decay.log2_decay) * step;
  if (lane == 0) factors.carry = last.since_beginning();
#pragma unroll
  for (int row = 0; row < factors.mix.kSide; ++row) {
    const int token = 8 * row + lane / 4;
    const DecaySum own = decay.of_lane(token);
#pragma unroll
    for (int col = 0; col <= row; ++col) {
      float mix[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int other = 8 * col + lane % 4 * 2 + i;
        const float between =
            own.since(other, __shfl_sync(kAllLanes, decay.log2_decay, other)) * __shfl_sync(kAllLanes, step, other);
        const float gram = grams[row / 2][col / 2][col % 2 * 4 + row % 2 * 2 + i];
        mix[i] = other <= token ? gram * between + (other == token ? skip : 0) : 0;
      }
      reinterpret_cast<uint32_t*>(factors.mix.lines[factors.mix.quarter(row, col)])[lane] = pair_of<T>(mix[0], mix[1]);
    }
  }
}

// A block for each chunk and group, whose warps share out the group's heads. Block 0 sets up the queue of scans
// instead. `decays` is optional.
template <class T>
__global__ void __launch_bounds__(kPreparingThreads)
    ssd_prepare_kernel(kernel::SelectiveScan call, ScanScratch<SsdFactors> scratch, SsdDecays* decays, int groups,
                       int group) {
  __shared__ Tile<T, kChunk, kDim> b;
  __shared__ Tile<T, kChunk, kDim> c;
  begin_kernel();
  if (blockIdx.x == 0) return scratch.set_up_queue(call.sequences);
  const int chunk = (blockIdx.x - 1) / groups;
  const int own_group = (blockIdx.x - 1) % groups;
  const Piece piece = piece_at<kChunk>(call.sequences, chunk);
  if (piece.rows <= 0 || (has_states(call.sequences) && piece.end - piece.begin == 1)) return;
  b.template fetch<kPreparingThreads>(at<T>(call.b, piece.first, own_group * kDim), call.b.stride, piece.rows, kDim);
  c.template fetch<kPreparingThreads>(at<T>(call.c, piece.first, own_group * kDim), call.c.stride, piece.rows, kDim);
  commit_fetches();
  if (threadIdx.x < piece.rows) prefetch(at<T>(call.dt, piece.first + threadIdx.x, own_group * group));
  await_fetches<0>();

  Grams grams;
#pragma unroll
  for (int i = 0; i < kDim; i += kFragment) {
#pragma unroll
    for (int col = 0; col < kChunkFragments; ++col) {
      const Right right = b.right(col * kFragment, i);
#pragma unroll
      for (int row = col; row < kChunkFragments; ++row)
        multiply_add<T>(grams[row][col], c.left(row * kFragment, i), right);
    }
  }
  const int64_t heads = call.dt.cols;
  const Tensor& positions = call.sequences.positions;
  for (int head = own_group * group + uniform_warp_index(); head < (own_group + 1) * group; head += kPreparingWarps) {
    const DecayRule rule(call, head);
    const float step = rule.step(input_of_lane<T>(call.dt, head, piece.first, piece.rows));
    const DecaySum decay = DecaySum::of(rule.rate * step, positions, piece.first, piece.rows);
    put_factors<T>(scratch.factors[chunk * heads + head], grams, decay, step, *at<float>(call.skip, 0, head));
    if (decays == nullptr || piece.first % kSpan != 0) continue;

    const int next = piece.first + kChunk;
    const int rest = static_cast<int>(call.x.rows) - next;
    const float next_step = rule.step(input_of_lane<T>(call.dt, head, next, rest));
    SsdDecays& span = decays[piece.first / kSpan * heads + head];
    put_span_decays(span, decay, DecaySum::of(rule.rate * next_step, positions, next, rest));
    span.steps[lane_index()] = step;
    span.steps[kChunk + lane_index()] = next_step;
  }
}

template <int HeadDim>
struct Form {
  using Factors = SsdFactors;
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kCols = HeadDim;
};

// Moves the state past a chunk and replaces X with the output. `Reversed`, it moves the state's gradient back over the
// chunk and replaces the output's gradient with that of X, which swaps b with c and the reads with the writes.
template <bool Reversed, bool WantsResult, class T, int HeadDim>
__device__ void advance(State& state, ChunkStage<Form<HeadDim>, T>& stage, int col) {
  const SsdFactors& factors = stage.factors;
  Left inputs[kChunkFragments];
#pragma unroll
  for (int n = 0; n < kChunkFragments; ++n) inputs[n] = stage.values.left_transposed(n * kFragment, col);
  Columns result;
  read_and_decay<T>(state, factors.carry, [&](int i, const Left& fragment) {
#pragma unroll
    for (int n = 0; WantsResult && n < kChunkFragments; ++n)
      multiply_add<T>(result[n], fragment, (Reversed ? stage.k : stage.q).right(n * kFragment, i * kFragment));
  });
  __syncwarp();
#pragma unroll
  for (int n = 0; n < kChunkFragments; ++n) {
    const Sums added = scaled_cols(unpacked<T>(inputs[n]), (Reversed ? factors.read : factors.write) + n * kFragment);
    add_to_state(state, added.rounded<T>(), Reversed ? stage.q : stage.k, n);
    if (!WantsResult) continue;
    result[n] = scaled_cols(result[n], (Reversed ? factors.write : factors.read) + n * kFragment);
#pragma unroll
    for (int m = 0; m < kChunkFragments; ++m) {
      if (Reversed && m >= n) multiply_add<T>(result[n], inputs[m], factors.mix.right_transposed(m, n));
      if (!Reversed && m <= n) multiply_add<T>(result[n], inputs[m], as_right(factors.mix.left(n, m)));
    }
    put_transposed(stage, n, col, result[n].template rounded<T>());
  }
}

template <class T, int HeadDim>
__global__ void __launch_bounds__(kScanThreads<Form<HeadDim>>, 1)
    ssd_scan_kernel(kernel::SelectiveScan call, ScanPlan<Form<HeadDim>> plan) {
  begin_kernel();
  scan_sequences<T>(plan, call.sequences, call.x, call.out,
                    [](State& state, auto& stage, int col) { advance<false, true>(state, stage, col); });
}

template <class T, int HeadDim>
__global__ void __launch_bounds__(kScanThreads<Form<HeadDim>>, 1)
    ssd_backward_scans_kernel(kernel::SelectiveScanBackward call, StateStrip* states, StateStrip* dstates,
                              ScanPlan<Form<HeadDim>> plan) {
  begin_kernel();
  scan_both_ways<T, /*KeepsResult=*/false>(
      plan, {call.forward.x, call.forward.out, states}, {call.dout, call.dx, dstates},
      [](State& state, auto& stage, int col) { advance<false, false>(state, stage, col); },
      [](State& dstate, auto& stage, int col) { advance<true, true>(dstate, stage, col); });
}

void prepare(Context& context, const kernel::SelectiveScan& call, const ScanScratch<SsdFactors>& scratch,
             SsdDecays* decays) {
  with_half(call.x.dtype, [&]<class T>(T) {
    launch(context, ssd_prepare_kernel<T>, {blocks(1 + scratch.chunks * call.groups()), kPreparingThreads}, call,
           scratch, decays, static_cast<int>(call.groups()), group_of(call));
  });
}

template <int HeadDim>
ScanPlan<Form<HeadDim>> plan_of(const Gpu& gpu, const kernel::SelectiveScan& call,
                                const ScanScratch<SsdFactors>& scratch) {
  return {call.c, call.b, scratch, static_cast<int>(call.heads()), group_of(call), stages_for(gpu)};
}

}  // namespace

size_t chunked_ssd_bytes(const kernel::SelectiveScan& call) {
  ScratchParts parts;
  const ScanScratch<SsdFactors> scratch(parts, call.sequences, call.heads());
  return parts.bytes();
}

void enqueue_chunked_ssd(Context& context, const kernel::SelectiveScan& call) {
  ScratchParts parts(context.scratch.data());
  const ScanScratch<SsdFactors> scratch(parts, call.sequences, call.heads());
  prepare(context, call, scratch, nullptr);
  with_ssd_instance(call, [&]<class T, int HeadDim>(T, std::integral_constant<int, HeadDim>) {
    launch(context, ssd_scan_kernel<T, HeadDim>, scan_grid<Form<HeadDim>>(context.gpu), call,
           plan_of<HeadDim>(context.gpu, call, scratch));
  });
}

size_t chunked_ssd_bytes(const kernel::SelectiveScanBackward& call) {
  ScratchParts parts;
  const SsdBackwardScratch scratch(parts, call.forward);
  return parts.bytes();
}

void enqueue_chunked_ssd(Context& context, const kernel::SelectiveScanBackward& call) {
  const kernel::SelectiveScan& forward = call.forward;
  ScratchParts parts(context.scratch.data());
  const SsdBackwardScratch scratch(parts, forward);
  prepare(context, forward, scratch.forward, scratch.decays);
  with_ssd_instance(forward, [&]<class T, int HeadDim>(T, std::integral_constant<int, HeadDim>) {
    launch(context, ssd_backward_scans_kernel<T, HeadDim>, scan_grid<Form<HeadDim>>(context.gpu), call, scratch.states,
           scratch.dstates, plan_of<HeadDim>(context.gpu, forward, scratch.forward));
  });
  enqueue_ssd_gradients(context, call, scratch);
}

}  // namespace ferrule::cuda
