#include "backend/cuda/recurrent/delta_chunks.cuh"

// The gradients of q and k, for each span and key head. In the terms of delta_chunks.cuh, over a span, with S the state
// before it and dS the gradient of the state after it:
//
//   M = D * dout U', on and below the diagonal
//   N = -D * dV U', below the diagonal
//   dQ = (read * dout) S' + M K
//   dK = (write * U) dS' - (read * dV) S' + M' Q + (N + N') K
//
// A block takes the value heads of a key head in turn, and streams each in slices of value columns. The stream goes on
// into the block's next span while it finishes this one.
namespace ferrule::cuda {
namespace {

constexpr int kSpanFragments = kSpan / kFragment;
constexpr int kWarps = 2 * kSpanFragments;
constexpr int kThreads = kWarps * kWarp;
constexpr int kOwnFragments = kDimFragments / 2;  // of a warp's rows of dQ and dK
constexpr int kSlice = 32;
constexpr int kSliceFragments = kSlice / kFragment;
constexpr int kSlices = kDim / kSlice;

struct StateSlice {
  StateStrip strips[kSliceFragments];
};

template <class T>
struct Slice {
  StateSlice state;
  StateSlice dstate;
  Tile<T, kSpan, 3 * kSlice> rows;  // dout, dV and U, side by side
  SpanDecays decays;
};

template <class T>
union Stage {
  Slice<T> slice;
  Tile<T, kSpan, kSpan> pairs[2];  // after the last slice: M and N, summed over the heads
};

// The SpanTerms, as the warps leave them.
struct WarpTerms {
  float arriving[2][kSpan];
  float leaving[kWarps][kSpan];
  float written[2][kSpan];
  float dv_u[kSpan];
  float carried[kWarps];
};

// The stages follow it.
template <class T>
struct Memory {
  Tile<T, kSpan, kDim> units[2];  // the normalized queries and keys
  WarpTerms terms;
  float inverse_norms[2][kSpan];
  float projections[2][2][kSpan];
};
static_assert(sizeof(Memory<Bf16>) + 2 * sizeof(Stage<Bf16>) <= 99 * 1024, "consumer GPUs give a block no more");
static_assert(kDeepStages <= kSlices, "the queries and keys must land before the first head ends");

// A warp has one fragment of rows. On side 0 it computes M and the left half of dQ and dK, and on side 1 N and the
// right half. Later rows have more work, so warps that share a tensor core get an early and a late one.
struct Role {
  int warp = uniform_warp_index();
  int side = warp / kSpanFragments;
  int fragment = side == 0 ? warp : kWarps - 1 - warp;
  int row = fragment * kFragment;

  __device__ int token(int half) const { return row + Sums::row_of_half(half); }
  __device__ int col(int own_fragment) const { return (side * kOwnFragments + own_fragment) * kFragment; }
};

// Multiplies a lane's two rows by their factors, each of which fills both halves of a pair.
template <class T>
__device__ Left scaled_rows(Left left, const uint32_t (&factors)[2]) {
  using Pair = std::conditional_t<std::is_same_v<T, Bf16>, __nv_bfloat162, __half2>;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pair product =
        __hmul2(reinterpret_cast<const Pair&>(left.pairs[i]), reinterpret_cast<const Pair&>(factors[i % 2]));
    left.pairs[i] = reinterpret_cast<const uint32_t&>(product);
  }
  return left;
}

// Four lanes take each row of the queries and of the keys.
template <class T>
__device__ void normalize(Memory<T>& memory) {
  constexpr int kLanes = kThreads / kSpan;
  constexpr int kPacks = kDim / kPack / kLanes;
  const int row = threadIdx.x / kLanes;
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    T* own = &memory.units[which].values[row][threadIdx.x % kLanes * kPacks * kPack];
    Words<T, kPack> packs[kPacks];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      packs[i] = Words<T, kPack>::read(own + i * kPack);
      for (const float value : packs[i].floats().values) squares += value * value;
    }
    const float factor = inverse_norm(reduce_lanes(squares, kLanes));
    if (threadIdx.x % kLanes == 0) memory.inverse_norms[which][row] = factor;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      Floats<kPack> values = packs[i].floats();
      for (float& value : values.values) value *= factor;
      store(own + i * kPack, values);
    }
  }
}

// Sums a fragment's four columns over the lanes that share them, where a lane holds two rows' sum for each. The lanes
// end with different columns, which halves the exchanges.
__device__ void put_column_totals(float* totals, const float (&own)[4]) {
  const int lane = lane_index();
  const auto merged = [&](int distance, float low, float high) {
    const bool keeps_high = (lane & distance) != 0;
    return (keeps_high ? high : low) + __shfl_xor_sync(kAllLanes, keeps_high ? low : high, distance);
  };
  float total = merged(8, merged(4, own[0], own[1]), merged(4, own[2], own[3]));
  total += __shfl_xor_sync(kAllLanes, total, 16);
  if (lane < 16) totals[lane / 8 * 8 + lane % 4 * 2 + lane / 4 % 2] = total;
}

// A thread for each token, and one more.
__device__ void put_terms(SpanTerms& target, const WarpTerms& terms) {
  const int token = threadIdx.x;
  if (token == kSpan) {
    float carried = 0;
    for (const float part : terms.carried) carried += part;
    target.carried = carried;
  }
  if (token >= kSpan) return;
  float net = terms.arriving[0][token] + terms.arriving[1][token];
#pragma unroll
  for (int fragment = 0; fragment < kSpanFragments; ++fragment) {
    if (fragment >= token / kFragment)
      net -= terms.leaving[fragment][token] + terms.leaving[kWarps - 1 - fragment][token];
  }
  target.net[token] = net;
  target.written[token] = terms.written[0][token] + terms.written[1][token];
  target.dv_u[token] = terms.dv_u[token];
}

// A warp's registers, and the steps that work on them.
template <class T>
struct WarpGradients {
  Memory<T>& memory;
  Role role;
  // Fragments of the warp's rows, from the diagonal leftwards.
  Left products[kSpanFragments];    // Q K' or K K'
  Sums head_pairs[kSpanFragments];  // dout U' or dV U'
  Sums pairs[kSpanFragments];       // M or N, over the heads so far
  Sums dq[kOwnFragments];
  Sums dk_read[kOwnFragments];
  Sums dk_written[kOwnFragments];
  float carried[4] = {};  // a product whose diagonal sums to that of S * dS
  // The rows' dot products of Q and K with their gradients so far. A head's terms are what it adds to these.
  float read_dots[2] = {};
  float written_dots[2] = {};

  // Before the first head ends. The whole block must call it.
  __device__ void prepare_units() {
    normalize(memory);
    __syncthreads();
#pragma unroll
    for (Sums& sums : pairs) sums = {};
#pragma unroll
    for (int col = 0; col < kDim; col += kFragment) {
      const Left own = memory.units[role.side].left(role.row, col);
#pragma unroll
      for (int j = 0; j < kSpanFragments; ++j) {
        if (j <= role.fragment) multiply_add<T>(pairs[j], own, memory.units[1].right(role.row - j * kFragment, col));
      }
    }
#pragma unroll
    for (int j = 0; j < kSpanFragments; ++j) {
      products[j] = pairs[j].template rounded<T>();
      pairs[j] = {};
    }
  }

  __device__ void add_slice(const Slice<T>& stage) {
    uint32_t query_read[2];
    uint32_t key_read[2];
    uint32_t write[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float read = stage.decays.read[role.token(half)];
      const float to_end = stage.decays.write[role.token(half)];
      query_read[half] = pair_of<T>(read * kTunedQueryScale, read * kTunedQueryScale);
      key_read[half] = pair_of<T>(-read, -read);
      write[half] = pair_of<T>(to_end, to_end);
    }
#pragma unroll
    for (int strip = 0; strip < kSliceFragments; ++strip) {
      const int col = strip * kFragment;
      Left dout = stage.rows.left(role.row, col);
      Left dv = stage.rows.left(role.row, kSlice + col);
      const Left u = scaled_rows<T>(stage.rows.left(role.row, 2 * kSlice + col), write);
      const Left own = role.side == 0 ? dout : dv;
#pragma unroll
      for (int j = 0; j < kSpanFragments; ++j) {
        if (j <= role.fragment)
          multiply_add<T>(head_pairs[j], own, stage.rows.right(role.row - j * kFragment, 2 * kSlice + col));
      }
      dout = scaled_rows<T>(dout, query_read);
      dv = scaled_rows<T>(dv, key_read);
#pragma unroll
      for (int j = 0; j < kOwnFragments; ++j) {
        const auto fragment_of = [&](const StateSlice& slice) {
          const auto* lines = reinterpret_cast<const uint4*>(slice.strips[strip].pairs[role.side * kOwnFragments + j]);
          return read_quarters<Right, true>(lines + lane_index());
        };
        const Right state = fragment_of(stage.state);
        multiply_add<T>(dq[j], dout, state);
        multiply_add<T>(dk_read[j], dv, state);
        multiply_add<T>(dk_written[j], u, fragment_of(stage.dstate));
      }
      static_assert(sizeof(StateStrip) == kThreads * sizeof(uint4));
      const uint4 state = reinterpret_cast<const uint4*>(&stage.state.strips[strip])[threadIdx.x];
      const uint4 dstate = reinterpret_cast<const uint4*>(&stage.dstate.strips[strip])[threadIdx.x];
      multiply_add_half<T>(carried, {state.x, 0, state.y, 0}, dstate.x, dstate.y);
      multiply_add_half<T>(carried, {state.z, 0, state.w, 0}, dstate.z, dstate.w);
    }
  }

  // Adds this lane's share of the dot products of the warp's rows with those of Q or K.
  __device__ void add_dots(float (&dots)[2], int which, const Sums (&gradient)[kOwnFragments]) const {
#pragma unroll
    for (int j = 0; j < kOwnFragments; ++j) {
      const Sums unit = unpacked<T>(memory.units[which].left(role.row, role.col(j)));
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) dots[Sums::half(i)] += unit[i] * gradient[j][i];
    }
  }

  __device__ void end_head(const SpanDecays& decays) {
    WarpTerms& terms = memory.terms;
    float reads[2] = {};
    float writes[2] = {};
    add_dots(reads, 0, dq);
    add_dots(reads, 1, dk_read);
    add_dots(writes, 1, dk_written);
    float arriving[2] = {reads[0] - read_dots[0], reads[1] - read_dots[1]};
    const DecaySum own[2] = {{decays.log2_decay[role.token(0)], decays.start[role.token(0)]},
                             {decays.log2_decay[role.token(1)], decays.start[role.token(1)]}};
    const float factor = role.side == 0 ? kTunedQueryScale : -1;
#pragma unroll
    for (int j = 0; j < kSpanFragments; ++j) {
      if (j > role.fragment) break;
      const int first = role.row - j * kFragment;
      const Sums product = unpacked<T>(products[j]);
      const Floats<2> others[2] = {read_pack<2>(&decays.log2_decay[first + Sums::col(0)]),
                                   read_pack<2>(&decays.log2_decay[first + Sums::col(4)])};
      float leaving[4] = {};
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) {
        const int distance = j > 0 ? kFragment : Sums::row(i) - Sums::col(i);  // any positive one, off the diagonal
        if (distance == 0 && role.side == 1) terms.dv_u[role.token(Sums::half(i))] = head_pairs[j][i];
        const float decay = own[Sums::half(i)].since(first + Sums::col(i), others[i / 4][i % 2]);
        const float value = j > 0 || distance >= role.side ? head_pairs[j][i] * decay * factor : 0;
        const float term = distance > 0 ? value * product[i] : 0;
        pairs[j][i] += value;
        arriving[Sums::half(i)] += term;
        leaving[i / 4 * 2 + i % 2] += term;
      }
      put_column_totals(&terms.leaving[role.warp][first], leaving);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 sums = {reduce_lanes(arriving[half], 4), reduce_lanes(writes[half] - written_dots[half], 4)};
      read_dots[half] = reads[half];
      written_dots[half] = writes[half];
      if (lane_index() % 4 != 0) continue;
      terms.arriving[role.side][role.token(half)] = sums.x;
      terms.written[role.side][role.token(half)] = sums.y;
    }
    const float total = reduce_lanes(Sums::row(0) == Sums::col(0)   ? carried[0]
                                     : Sums::row(1) == Sums::col(1) ? carried[1]
                                                                    : 0);
    if (lane_index() == 0) terms.carried[role.warp] = total;
  }

  __device__ void begin_head() {
#pragma unroll
    for (Sums& sums : head_pairs) sums = {};
#pragma unroll
    for (float& value : carried) value = 0;
  }

  // sums += left * (one fragment of the rows of Q or K).
  __device__ void add_product(Sums (&sums)[kOwnFragments], const Left& left, int which, int row) const {
#pragma unroll
    for (int j = 0; j < kOwnFragments; ++j) {
      multiply_add<T>(sums[j], left, memory.units[which].right_transposed(row, role.col(j)));
    }
  }

  // Replaces Q and K with the gradients of q and k. The whole block must call it.
  __device__ void finish(Stage<T>& stage) {
#pragma unroll
    for (int j = 0; j < kSpanFragments; ++j) {
      if (j <= role.fragment) stage.pairs[role.side].put(role.row, role.row - j * kFragment, pairs[j]);
    }
    __syncthreads();
    Sums dk[kOwnFragments];
#pragma unroll
    for (int i = 0; i < kOwnFragments * Sums::kCount; ++i) {
      dk[i / Sums::kCount][i % Sums::kCount] =
          dk_read[i / Sums::kCount][i % Sums::kCount] + dk_written[i / Sums::kCount][i % Sums::kCount];
    }
    for (int row = 0; row <= role.row; row += kFragment) {
      add_product(dq, stage.pairs[0].left(role.row, row), 1, row);
      add_product(dk, stage.pairs[1].left(role.row, row), 1, row);
    }
    for (int row = role.row; row < kSpan; row += kFragment) {
      add_product(dk, stage.pairs[0].left_transposed(row, role.row), 0, row);
      add_product(dk, stage.pairs[1].left_transposed(row, role.row), 1, row);
    }
    put_projections(0, dq);
    put_projections(1, dk);
    __syncthreads();
    put_gradient(0, dq);
    put_gradient(1, dk);
    __syncthreads();
  }

  __device__ void put_projections(int which, const Sums (&gradient)[kOwnFragments]) const {
    float dots[2] = {};
    add_dots(dots, which, gradient);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = reduce_lanes(dots[half], 4);
      if (lane_index() % 4 == 0) memory.projections[which][role.side][role.token(half)] = sum;
    }
  }

  // Through the normalization, which removes the part along the vector.
  __device__ void put_gradient(int which, const Sums (&gradient)[kOwnFragments]) const {
    float projections[2];
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = role.token(half);
      projections[half] = memory.projections[which][0][token] + memory.projections[which][1][token];
      factors[half] = memory.inverse_norms[which][token];
    }
#pragma unroll
    for (int j = 0; j < kOwnFragments; ++j) {
      Sums values = unpacked<T>(memory.units[which].left(role.row, role.col(j)));
#pragma unroll
      for (int i = 0; i < Sums::kCount; ++i) {
        values[i] = (gradient[j][i] - values[i] * projections[Sums::half(i)]) * factors[Sums::half(i)];
      }
      __syncwarp();
      memory.units[which].put(role.row, role.col(j), values);
    }
  }
};

__device__ void await_next_stage(int stages) {
  await_own_stage(stages);
  __syncthreads();
}

// An item is a span and a key head. Blocks take every gridDim.x-th one.
struct Items {
  int count;
  int key_heads;
  int group;
  int stages;
};

// Walks over the slices of a block's items, and fetches them.
struct SliceStream {
  int item = blockIdx.x;
  int remaining = 0;  // slices of that item
  int span = 0;
  int col = 0;

  template <class T>
  __device__ void fetch_next(Slice<T>& slice, const kernel::GatedDeltaBackward& call, const BackwardScratch& scratch,
                             const Items& items) {
    if (item >= items.count) return commit_fetches();
    if (remaining == 0) {
      remaining = items.group * kSlices;
      span = item / items.key_heads;
      col = item % items.key_heads * items.group * kDim;
    }
    const int64_t place = span * call.dv.cols + col;
    fetch_struct<kThreads>(slice.state, reinterpret_cast<const StateSlice*>(scratch.states + place / kFragment));
    fetch_struct<kThreads>(slice.dstate, reinterpret_cast<const StateSlice*>(scratch.dstates + place / kFragment));
    fetch_struct<kThreads>(slice.decays, scratch.decays + place / kDim);
    constexpr int kRowPacks = kSlice / kPack;
    static_assert(kSpan * kRowPacks == kThreads);
    const int row = span * kSpan + threadIdx.x / kRowPacks;
    const int own_col = threadIdx.x % kRowPacks * kPack;
    const auto fetch_rows = [&](int third, const Tensor& tensor) {
      fetch_pack(shared_address(&slice.rows.values[threadIdx.x / kRowPacks][third * kSlice + own_col]),
                 at<T>(tensor, row, col + own_col), row < call.dv.rows);
    };
    fetch_rows(0, call.dout);
    fetch_rows(1, call.dv);
    fetch_rows(2, scratch.u);
    commit_fetches();
    col += kSlice;
    if (--remaining == 0) item += gridDim.x;
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    span_gradients_kernel(kernel::GatedDeltaBackward call, BackwardScratch scratch, Items items) {
  begin_kernel();
  Memory<T>& memory = shared_as<Memory<T>>();
  auto* stages = reinterpret_cast<Stage<T>*>(&memory + 1);
  const kernel::GatedDelta& forward = call.forward;
  SliceStream stream;
  // `index` is the stage that was used last, and is free to be refilled.
  int index = 0;
#pragma unroll 1
  for (; index < items.stages - 1; ++index) stream.fetch_next(stages[index].slice, call, scratch, items);
  await_next_stage(items.stages);
  for (int item = blockIdx.x; item < items.count; item += gridDim.x) {
    const int first = item / items.key_heads * kSpan;
    const int rows = static_cast<int>(forward.v.rows) - first;
    const int key_col = item % items.key_heads * kDim;
    // These land with the next slice that is fetched. A thread refills the packs that it has itself copied out.
    memory.units[0].template fetch<kThreads>(at<T>(forward.q, first, key_col), forward.q.stride, rows, kDim);
    memory.units[1].template fetch<kThreads>(at<T>(forward.k, first, key_col), forward.k.stride, rows, kDim);
    WarpGradients<T> gradients{memory};
    for (int head = 0; head < items.group; ++head) {
      gradients.begin_head();
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice > 0) await_next_stage(items.stages);
        stream.fetch_next(stages[index].slice, call, scratch, items);
        index = index + 1 < items.stages ? index + 1 : 0;
        gradients.add_slice(stages[index].slice);
      }
      if (head == 0) gradients.prepare_units();
      gradients.end_head(stages[index].slice.decays);
      await_next_stage(items.stages);
      put_terms(scratch.terms[item * items.group + head], memory.terms);
    }
    gradients.finish(stages[index]);
    memory.units[0].template write_to<kThreads>(at<T>(call.dq, first, key_col), call.dq.stride, rows, kDim);
    memory.units[1].template write_to<kThreads>(at<T>(call.dk, first, key_col), call.dk.stride, rows, kDim);
  }
}

}  // namespace

void enqueue_span_gradients(Context& context, const kernel::GatedDeltaBackward& call, const BackwardScratch& scratch) {
  const int key_heads = static_cast<int>(call.forward.key_heads());
  const Items items{static_cast<int>(scratch.spans) * key_heads, key_heads, group_of(call.forward),
                    stages_for(context.gpu)};
  with_half(call.dout.dtype, [&]<class T>(T) {
    const Grid grid{blocks(std::min(items.count, context.gpu.multiprocessors)), kThreads,
                    sizeof(Memory<T>) + items.stages * sizeof(Stage<T>)};
    launch(context, span_gradients_kernel<T>, grid, call, scratch, items);
  });
}

}  // namespace ferrule::cuda
