#include "backend/cuda/recurrent/ssd_chunks.cuh"

// The gradients of b, c, dt and the heads' vectors, from the states that the scans saved. With E = (D * dout X')
// diag(step), and summed over the heads of a group:
//
//   dC = read * dout S' + E B
//   dB = write * X dS' + E' C
//
// A block takes a span and a group. The two formulas mirror each other, so its warps form two sides that run the same
// code, each warp on 16 tokens. Both sides compute E, which spares them any exchange.
namespace ferrule::cuda {
namespace {

constexpr int kThreads = kSsdGradientWarps * kWarp;
constexpr int kSpanFragments = kSpan / kFragment;

enum Side : int { kReader, kWriter };

template <int HeadDim>
struct SavedState {
  StateStrip strips[HeadDim / kFragment];
};

// Pairs are by Side.
template <class T, int HeadDim>
struct HeadStage {
  Tile<T, kSpan, HeadDim> values[2];  // dout and x
  SavedState<HeadDim> states[2];      // S and dS
  SsdDecays decays;
};

template <class T, int HeadDim>
struct Memory {
  Tile<T, kSpan, kDim> keys[2];  // c and b, and in the end their gradients
  HeadStage<T, HeadDim> stages[2];
};

// Without a second stage a block fits consumer GPUs.
template <int HeadDim>
constexpr size_t shared_bytes(int stages) {
  return sizeof(Memory<Bf16, HeadDim>) - (2 - stages) * sizeof(HeadStage<Bf16, HeadDim>);
}
static_assert(shared_bytes<kWideSsdHead>(1) <= 99 * 1024);

// This thread's share of the sum of S * dS.
template <class T, int HeadDim>
__device__ float state_overlap(const SavedState<HeadDim> (&states)[2]) {
  constexpr int kElements = HeadDim * kDim;
  static_assert(kElements % (kThreads * kPack) == 0);
  float sum = 0;
#pragma unroll
  for (int first = 0; first < kElements; first += kThreads * kPack) {
    const auto own = [&](Side side) {
      return Words<T, kPack>::read(reinterpret_cast<const T*>(&states[side]) + first + threadIdx.x * kPack).floats();
    };
    const Floats<kPack> state = own(kReader);
    const Floats<kPack> dstate = own(kWriter);
    for (int i = 0; i < kPack; ++i) sum = fmaf(state[i], dstate[i], sum);
  }
  return sum;
}

// A warp's 16 rows of dC or dB.
template <class T, int HeadDim>
class Strip {
 public:
  __device__ explicit Strip(Memory<T, HeadDim>& memory) : memory_(memory) {
#pragma unroll
    for (int i = 0; i < kDim; i += kFragment) {
      const Left own = memory.keys[side_].left(first_, i);
      for_each_partner([&](int n) { multiply_add<T>(grams_[n], own, memory.keys[1 - side_].right(n * kFragment, i)); });
    }
  }

  __device__ void add_head(const HeadStage<T, HeadDim>& stage, SsdTerms& terms) {
    const SsdDecays& decays = stage.decays;
    Left values[kStrips];
#pragma unroll
    for (int k = 0; k < kStrips; ++k) values[k] = stage.values[side_].left(first_, k * kFragment);
    Token tokens[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = first_ + Sums::row_of_half(half);
      tokens[half] = {.index = index,
                      .start = decays.start[index],
                      .log2_decay = decays.log2_decay[index],
                      .edge = (side_ == kReader ? decays.read : decays.write)[index],
                      .step = side_ == kReader ? 1 : decays.steps[index]};
    }
    add_through_state(stage.states[side_], values, tokens);
    add_within_span(stage, values, tokens);

#pragma unroll
    for (const Token& token : tokens) {
      const float through_state = reduce_lanes(token.through_state, 4) * token.edge;
      const float within = reduce_lanes(token.within, 4);
      const float own = reduce_lanes(token.own, 4);
      const float dskip = reduce_lanes(token.dskip, 4);
      if (lane_index() % 4 != 0) continue;
      if (side_ == kReader) {
        terms.reached[token.index] = within + through_state;
        terms.dskip[token.index] = dskip;
      } else {
        terms.own[token.index] = own;
        terms.left[token.index] = within;
        terms.written[token.index] = through_state;
      }
    }
    const float carried = reduce_lanes(state_overlap<T>(stage.states));
    if (lane_index() == 0) terms.carried[warp_index()] = carried;
  }

  // Leaves the gradients in place of the keys. The whole block must call it.
  __device__ void finish() {
    for_each_partner([&](int n) {
      const Left dgram = dgrams_[n].template rounded<T>();
#pragma unroll
      for (int i = 0; i < kDimFragments; ++i)
        multiply_add<T>(totals_[i], dgram, memory_.keys[1 - side_].right_transposed(n * kFragment, i * kFragment));
    });
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kDimFragments; ++i) memory_.keys[side_].put(first_, i * kFragment, totals_[i]);
    __syncthreads();
  }

 private:
  static constexpr int kStrips = HeadDim / kFragment;

  // One of a lane's two rows, and its share of that token's SsdTerms.
  struct Token {
    int index;
    int start;
    float log2_decay;
    float edge;  // the decay between it and the saved state
    float step;  // 1 for a reader
    float through_state = 0;
    float within = 0;
    float own = 0;
    float dskip = 0;
  };

  // Calls body(n) for each fragment of tokens that these read from, or write to.
  template <class Body>
  __device__ void for_each_partner(Body body) const {
#pragma unroll
    for (int n = 0; n < kSpanFragments; ++n) {
      if (side_ == kReader ? n * kFragment <= first_ : n * kFragment >= first_) body(n);
    }
  }

  __device__ void add_through_state(const SavedState<HeadDim>& state, const Left (&values)[kStrips],
                                    Token (&tokens)[2]) {
#pragma unroll
    for (int i = 0; i < kDimFragments; ++i) {
      Sums product;
#pragma unroll
      for (int k = 0; k < kStrips; ++k) {
        const uint32_t* line = &state.strips[k].pairs[i][lane_index() / 8][lane_index() % 8 * 4];
        multiply_add<T>(product, values[k], read_quarters<Right, true>(line));
      }
      const Sums keys = unpacked<T>(memory_.keys[side_].left(first_, i * kFragment));
#pragma unroll
      for (int j = 0; j < Sums::kCount; ++j) {
        Token& token = tokens[Sums::half(j)];
        token.through_state = fmaf(product[j], keys[j], token.through_state);
        totals_[i][j] = fmaf(product[j], token.edge * token.step, totals_[i][j]);
      }
    }
  }

  __device__ void add_within_span(const HeadStage<T, HeadDim>& stage, const Left (&values)[kStrips],
                                  Token (&tokens)[2]) {
    const SsdDecays& decays = stage.decays;
    for_each_partner([&](int n) {
      Sums product;
#pragma unroll
      for (int k = 0; k < kStrips; ++k)
        multiply_add<T>(product, values[k], stage.values[1 - side_].right(n * kFragment, k * kFragment));
#pragma unroll
      for (int j = 0; j < Sums::kCount; ++j) {
        Token& token = tokens[Sums::half(j)];
        const int other = n * kFragment + Sums::col(j);
        const bool is_linked =
            decays.start[other] == token.start && (side_ == kReader ? other <= token.index : other >= token.index);
        // Within a sequence the sums only fall, so this is the later one less the earlier on either side.
        const float decay = quick_exp2(-fabsf(token.log2_decay - decays.log2_decay[other]));
        const float dgram = is_linked ? product[j] * decay * (side_ == kReader ? decays.steps[other] : 1) : 0;
        dgrams_[n][j] = fmaf(dgram, token.step, dgrams_[n][j]);
        const float term = dgram * grams_[n][j];
        const bool is_own = other == token.index;
        token.within += is_own ? 0 : term;
        token.own = is_own ? term : token.own;
        token.dskip = is_own ? product[j] : token.dskip;
      }
    });
  }

  Memory<T, HeadDim>& memory_;
  int side_ = uniform_warp_index() / kSpanFragments;
  int first_ = uniform_warp_index() % kSpanFragments * kFragment;
  Sums grams_[kSpanFragments];   // C B' or its transpose
  Sums dgrams_[kSpanFragments];  // E likewise
  Sums totals_[kDimFragments];
};

template <class T, int HeadDim>
__global__ void __launch_bounds__(kThreads, 1)
    ssd_span_gradients_kernel(kernel::SelectiveScanBackward call, SsdBackwardScratch scratch, int groups, int group,
                              int stages) {
  begin_kernel();
  const kernel::SelectiveScan& forward = call.forward;
  auto& memory = shared_as<Memory<T, HeadDim>>();
  const int span = blockIdx.x / groups;
  const int key_col = blockIdx.x % groups * kDim;
  const int first_head = blockIdx.x % groups * group;
  const int first = span * kSpan;
  const int rows = static_cast<int>(forward.x.rows) - first;
  const int64_t first_index = span * forward.dt.cols + first_head;
  const auto fetch_rows = [&](auto& tile, const Tensor& tensor, int col, int cols) {
    tile.template fetch<kThreads>(at<T>(tensor, first, col), tensor.stride, rows, cols);
  };
  const auto stage_of = [&](int member) -> auto& { return memory.stages[member & (stages - 1)]; };
  const auto fetch_head = [&](int member) {
    if (member >= group) return;
    HeadStage<T, HeadDim>& stage = stage_of(member);
    fetch_rows(stage.values[kReader], call.dout, (first_head + member) * HeadDim, HeadDim);
    fetch_rows(stage.values[kWriter], forward.x, (first_head + member) * HeadDim, HeadDim);
    const int64_t index = first_index + member;
    fetch_struct<kThreads>(stage.states[kReader], reinterpret_cast<const SavedState<HeadDim>*>(scratch.states) + index);
    fetch_struct<kThreads>(stage.states[kWriter],
                           reinterpret_cast<const SavedState<HeadDim>*>(scratch.dstates) + index);
    fetch_struct<kThreads>(stage.decays, scratch.decays + index);
    commit_fetches();
  };
  fetch_rows(memory.keys[kReader], forward.c, key_col, kDim);
  fetch_rows(memory.keys[kWriter], forward.b, key_col, kDim);
  commit_fetches();
  fetch_head(0);
  await_fetches<1>();

  Strip<T, HeadDim> strip(memory);
#pragma unroll 1
  for (int member = 0; member < group; ++member) {
    await_fetches<0>();
    if (stages > 1) fetch_head(member + 1);
    strip.add_head(stage_of(member), scratch.terms[first_index + member]);
    if (stages > 1) continue;
    __syncthreads();
    fetch_head(member + 1);
  }
  strip.finish();
  memory.keys[kReader].template write_to<kThreads>(at<T>(call.dc, first, key_col), call.dc.stride, rows, kDim);
  memory.keys[kWriter].template write_to<kThreads>(at<T>(call.db, first, key_col), call.db.stride, rows, kDim);
}

// A warp for each span and head, with two tokens in each lane.
template <class T>
__global__ void __launch_bounds__(kThreads)
    ssd_step_gradients_kernel(kernel::SelectiveScanBackward call, SsdBackwardScratch scratch, int heads) {
  begin_kernel();
  const kernel::SelectiveScan& forward = call.forward;
  const int index = blockIdx.x * kSsdGradientWarps + uniform_warp_index();
  const int span = index / heads;
  const int head = index % heads;
  if (span >= scratch.spans) return;
  const SsdTerms& terms = scratch.terms[index];
  const SsdDecays& decays = scratch.decays[index];
  const int first = span * kSpan + 2 * lane_index();
  float net[2];
  float written[2];
  float dstep[2];
  int start[2];
  float dt[2];
  float dskip = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int token = 2 * lane_index() + i;
    net[i] = terms.reached[token] - decays.steps[token] * terms.left[token];
    written[i] = decays.steps[token] * terms.written[token];
    dstep[i] = terms.own[token] + terms.left[token] + terms.written[token];
    start[i] = decays.start[token];
    dt[i] = first + i < forward.x.rows ? load<T, 1>(forward.dt, first + i, head)[0] : 0;
    dskip += terms.dskip[token];
  }
  float carried = 0;
  for (const float share : terms.carried) carried += share;
  const DecayRule rule(forward, head);
  const Floats<2> dlog_decays = log_decay_gradients(net, written, start, carried * decays.read[kSpan - 1]);

  float da_log = 0;
  float ddt_bias = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (first + i >= forward.x.rows) continue;
    const float ddt = (dstep[i] + dlog_decays[i] * rule.rate) * rule.step_slope(dt[i]);
    da_log += dlog_decays[i] * rule.log_decay(dt[i]);
    ddt_bias += ddt;
    *at<T>(call.ddt, first + i, head) = static_cast<T>(ddt);
  }
  scratch.parts.put(span, head, da_log, ddt_bias);
  scratch.dskip.put(span, head, dskip);
}

}  // namespace

void enqueue_ssd_gradients(Context& context, const kernel::SelectiveScanBackward& call,
                           const SsdBackwardScratch& scratch) {
  const kernel::SelectiveScan& forward = call.forward;
  const int heads = static_cast<int>(forward.heads());
  const int groups = static_cast<int>(forward.groups());
  const int stages = context.gpu.hopper ? 2 : 1;
  with_ssd_instance(forward, [&]<class T, int HeadDim>(T, std::integral_constant<int, HeadDim>) {
    launch(context, ssd_span_gradients_kernel<T, HeadDim>,
           {blocks(scratch.spans * groups), kThreads, shared_bytes<HeadDim>(stages)}, call, scratch, groups,
           group_of(forward), stages);
    launch(context, ssd_step_gradients_kernel<T>,
           {blocks(ceil_div<int64_t>(scratch.spans * heads, kSsdGradientWarps)), kThreads}, call, scratch, heads);
  });
  scratch.parts.add_to(context, call);
  scratch.dskip.add_to(context, call.dskip);
}

}  // namespace ferrule::cuda
