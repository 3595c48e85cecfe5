#include "backend/cuda/recurrent/delta_chunks.cuh"

// The scans over chunks. A warp keeps 16 columns of a state in registers, transposed, so that each product's sums are
// the next one's factor without a trip through shared memory. A team of such warps scans half a head, and has two more
// warps that only move chunks in and out.
//
// The kernels are persistent, with one block of two teams on each multiprocessor. Smaller blocks would not do: a long
// sequence makes few scans, and the GPU may put two on one multiprocessor while others idle.
namespace ferrule::cuda {
namespace {

constexpr int kMovingWarps = 2;
constexpr int kMovers = kMovingWarps * kWarp;
constexpr int kScanningWarps = 4;
constexpr int kTeamWarps = kMovingWarps + kScanningWarps;
constexpr int kTeamThreads = kTeamWarps * kWarp;
constexpr int kTeams = 2;
constexpr int kCols = kScanningWarps * kFragment;
constexpr int kHeadParts = kDim / kCols;

// A thread's place in its block.
struct Member {
  int team = uniform_warp_index() / kTeamWarps;
  int thread = static_cast<int>(threadIdx.x) - team * kTeamThreads;
  int col = (uniform_warp_index() % kTeamWarps - kMovingWarps) * kFragment;  // a scanning warp's first, in its team

  __device__ bool moves() const { return col < 0; }
  __device__ void sync_team() const { asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(kTeamThreads) : "memory"); }
};

template <class T>
struct Stage {
  Tile<T, kChunk, kDim> q;
  Tile<T, kChunk, kDim> k;
  Tile<T, kChunk, kCols> values;  // the chunk's input, and then its result
  ChunkFactors factors;
};

static_assert(kTeams * 2 * sizeof(Stage<Bf16>) <= 98 * 1024, "consumer GPUs give a block little more");

// The rows that a team scans for part of a head, from `begin` to `end`.
struct Scan {
  int head;
  int first_col;  // of the team, in the head
  int begin;
  int end;
  int first_chunk;
  int first_row;  // of that chunk, which may lie before `begin`
  int limit;      // rows from here on do not exist, or belong to a sequence with chunks of its own

  __device__ static Scan of_run(const kernel::GatedDelta& call, const Runs& runs, int run, int part) {
    const int begin = runs.begins[run];
    return {.head = part / kHeadParts,
            .first_col = part % kHeadParts * kCols,
            .begin = begin,
            .end = runs.begins[run + 1],
            .first_chunk = begin / kChunk,
            .first_row = begin / kChunk * kChunk,
            .limit = static_cast<int>(call.v.rows)};
  }

  __device__ static Scan of_sequence(const kernel::Recurrence& sequences, int sequence, int part) {
    const int begin = int_at(sequences.offsets, sequence);
    const int end = int_at(sequences.offsets, sequence + 1);
    return {.head = part / kHeadParts,
            .first_col = part % kHeadParts * kCols,
            .begin = begin,
            .end = end,
            .first_chunk = first_piece<kChunk>(sequences, sequence),
            .first_row = begin,
            .limit = end};
  }
};

// Calls body(the pack in the tile, its row there, the pack in the tensor) for a mover's packs of a chunk.
template <class T, int Cols, class Body>
__device__ void for_each_own_pack(int thread, Tile<T, kChunk, Cols>& tile, const Tensor& tensor, int first_row,
                                  int first_col, Body body) {
  constexpr int kRowPacks = Cols / kPack;
  constexpr int kRowsAtOnce = kMovers / kRowPacks;
  const int row = thread / kRowPacks;
  const int col = thread % kRowPacks * kPack;
  T* outside = at<T>(tensor, first_row + row, first_col + col);
#pragma unroll
  for (int i = 0; i < kChunk; i += kRowsAtOnce, outside += kRowsAtOnce * tensor.stride) {
    body(&tile.values[row + i][col], row + i, outside);
  }
}

// What all scans of a call share.
struct Plan {
  const ChunkFactors* factors;
  int* claimed;
  int group;
  int stages;
};

// Calls body(index) in one team for each index below `count`. The first ones are spread over the multiprocessors, and
// the rest go to whichever team is free, which does not affect any result.
template <class Body>
__device__ void for_each_scan(const Member& member, const Plan& plan, int count, Body body) {
  __shared__ int next[kTeams];
  const int teams = kTeams * gridDim.x;
  for (int index = member.team * gridDim.x + blockIdx.x; index < count; index = next[member.team]) {
    body(index);
    if (count <= teams) return;
    member.sync_team();
    if (member.thread == 0) next[member.team] = teams + atomicAdd(plan.claimed, 1);
    member.sync_team();
  }
}

// The scanning warps run work(stage, first row) for each chunk, with the chunk of `input` in stage.values. What they
// leave there goes to `output`.
template <bool Reversed, bool NeedsQueries, class T, class Work>
__device__ void for_each_chunk(const Member& member, const kernel::GatedDelta& call, const Plan& plan, const Scan& scan,
                               const Tensor& input, const Tensor& output, Work work) {
  Stage<T>* stages = &shared_as<Stage<T>>() + member.team * plan.stages;
  const int steps = ceil_div(scan.end - scan.first_row, kChunk);
  const auto chunk_at = [&](int step) { return Reversed ? steps - 1 - step : step; };
  const auto row_at = [&](int step) { return scan.first_row + chunk_at(step) * kChunk; };
  const auto after = [&](int index) { return index + 1 < plan.stages ? index + 1 : 0; };
  const int key_col = scan.head / plan.group * kDim;
  const int value_col = scan.head * kDim + scan.first_col;
  const auto fetch_tile = [&](auto& tile, const Tensor& tensor, int first, int col) {
    for_each_own_pack(member.thread, tile, tensor, first, col, [&](T* inside, int row, const T* outside) {
      fetch_pack(shared_address(inside), outside, row < scan.limit - first);
    });
  };
  // Copies out the stage's last result, and starts to fetch the chunk of `step`. A thread refills the packs that it has
  // itself copied out, so no barrier is needed in between.
  const auto exchange = [&](int step, Stage<T>& stage) {
    if (step < steps) {
      fetch_tile(stage.k, call.k, row_at(step), key_col);
      if (NeedsQueries) fetch_tile(stage.q, call.q, row_at(step), key_col);
      fetch_struct<kMovers>(stage.factors, plan.factors + (scan.first_chunk + chunk_at(step)) * call.b.cols + scan.head,
                            member.thread);
    }
    if (step >= plan.stages) {
      const int first = row_at(step - plan.stages);
      const auto copy_out = [&](const T* inside, int row, T* outside) {
        const uint4 pack = *reinterpret_cast<const uint4*>(inside);
        if (first + row >= scan.begin && first + row < scan.end) *reinterpret_cast<uint4*>(outside) = pack;
      };
      for_each_own_pack(member.thread, stage.values, output, first, value_col, copy_out);
    }
    if (step < steps) fetch_tile(stage.values, input, row_at(step), value_col);
    commit_fetches();
  };
  // The movers are stages - 1 steps ahead.
  const bool moves = member.moves();
#pragma unroll 1
  for (int step = moves ? 1 - plan.stages : 0, index = 0; step <= steps; ++step, index = after(index)) {
    if (step >= 0) {
      await_own_stage(plan.stages);
      member.sync_team();
    }
    if (moves) {
      exchange(step + plan.stages - 1, stages[index]);
    } else if (step < steps) {
      work(stages[index], row_at(step));
    }
  }
}

using State = Sums[kDimFragments];
using Columns = Sums[kChunkFragments];  // the warp's columns of a chunk's rows, transposed

// Multiplies each column of a fragment by its factor.
__device__ Sums scaled_cols(Sums sums, const float* factors) {
#pragma unroll
  for (int i = 0; i < Sums::kCount; i += 2) {
    const auto pair = read_pack<2>(factors + Sums::col(i));
    sums[i] *= pair[0];
    sums[i + 1] *= pair[1];
  }
  return sums;
}

template <class T>
__device__ void put_transposed(Stage<T>& stage, int fragment, int col, const Left& left) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t pair = 0;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(pair) : "r"(left.pairs[i]));
    const int row = fragment * kFragment + Sums::row_of_half(i / 2);
    *reinterpret_cast<uint32_t*>(&stage.values.values[row][col + Sums::col(i % 2 * 4)]) = pair;
  }
}

template <class T>
__device__ void save(StateStrip* strip, const State& state) {
  if (strip != nullptr) {
#pragma unroll
    for (int i = 0; i < kDimFragments; ++i) {
      const Left fragment = state[i].rounded<T>();
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) strip->pairs[i][pair][lane_index()] = fragment.pairs[pair];
    }
  }
  __syncwarp();  // keeps the stores apart from the products, which would wait for their registers
}

// Calls use(index, fragment) for each rounded fragment of the state, and applies the chunk's decay.
template <class T, class Use>
__device__ void read_and_decay(State& state, float carry, Use use) {
#pragma unroll
  for (int i = 0; i < kDimFragments; ++i) {
    use(i, state[i].rounded<T>());
#pragma unroll
    for (float& value : state[i].values) value *= carry;
  }
}

// state += left * (one fragment of the tile's rows).
template <class T>
__device__ void add_to_state(State& state, const Left& left, const Tile<T, kChunk, kDim>& tile, int fragment) {
#pragma unroll
  for (int i = 0; i < kDimFragments; ++i) {
    multiply_add<T>(state[i], left, tile.right_transposed(fragment * kFragment, i * kFragment));
  }
}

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

// Calls body(value, its offset in memory from the lane's first value).
template <class Body>
__device__ void for_each_value(State& state, Body body) {
#pragma unroll
  for (int i = 0; i < kDimFragments * Sums::kCount; ++i) {
    const int fragment = i / Sums::kCount;
    const int value = i % Sums::kCount;
    body(state[fragment][value], (fragment * kFragment + value / 4 * 8 + value % 2) * kDim + Sums::half(value) * 8);
  }
}

template <class T>
__global__ void __launch_bounds__(kTeams* kTeamThreads, 1)
    delta_scan_kernel(kernel::GatedDelta call, Runs runs, Plan plan) {
  begin_kernel();
  const Member member;
  const kernel::Recurrence& sequences = call.sequences;
  const bool keeps = has_states(sequences);
  const int parts = static_cast<int>(call.b.cols) * kHeadParts;
  for_each_scan(member, plan, parts * (keeps ? static_cast<int>(sequences.sources.cols) : *runs.count), [&](int index) {
    const int sequence = index / parts;
    const Scan scan = keeps ? Scan::of_sequence(sequences, sequence, index % parts)
                            : Scan::of_run(call, runs, sequence, index % parts);
    if (keeps && scan.end - scan.begin == 1) return;
    const int corner = (scan.head * kDim + Sums::col(0)) * kDim + scan.first_col + member.col + Sums::row(0);
    State state;
    if (keeps && !member.moves() && int_at(sequences.positions, scan.begin) != 0) {
      const float* source = source_state(sequences, sequence) + corner;
      for_each_value(state, [&](float& value, int offset) { value = source[offset]; });
    }
    for_each_chunk<false, true, T>(member, call, plan, scan, call.v, call.out,
                                   [&](Stage<T>& stage, int) { advance<true>(state, stage, member.col); });
    if (keeps && !member.moves()) {
      float* target = target_state(sequences, sequence) + corner;
      for_each_value(state, [&](float value, int offset) { target[offset] = value; });
    }
  });
}

// Even scans are of the gradient, and odd ones of the state. Where runs share a span, its first row's run saves the
// state, and its last row's run the gradient.
template <class T>
__global__ void __launch_bounds__(kTeams* kTeamThreads, 1)
    delta_backward_scans_kernel(kernel::GatedDeltaBackward call, BackwardScratch scratch, Plan plan) {
  begin_kernel();
  const Member member;
  const kernel::GatedDelta& forward = call.forward;
  const int parts = static_cast<int>(forward.b.cols) * kHeadParts;
  for_each_scan(member, plan, 2 * parts * *scratch.forward.runs.count, [&](int index) {
    const Scan scan = Scan::of_run(forward, scratch.forward.runs, index / 2 / parts, index / 2 % parts);
    const auto strip = [&](StateStrip* all, int row) {
      return all + (row / kSpan * forward.b.cols + scan.head) * kDimFragments +
             (scan.first_col + member.col) / kFragment;
    };
    State state;
    if (index % 2 == 0) {
      for_each_chunk<true, true, T>(member, forward, plan, scan, call.dout, call.dv, [&](Stage<T>& stage, int row) {
        const int end = min(row + kChunk, scan.limit);
        const bool saves = (end % kSpan == 0 || end == scan.limit) && end <= scan.end;
        save<T>(saves ? strip(scratch.dstates, row) : nullptr, state);
        retreat(state, stage, member.col);
      });
    } else {
      for_each_chunk<false, false, T>(member, forward, plan, scan, forward.v, scratch.u, [&](Stage<T>& stage, int row) {
        save<T>(row % kSpan == 0 && row >= scan.begin ? strip(scratch.states, row) : nullptr, state);
        advance<false>(state, stage, member.col);
      });
    }
  });
}

Plan plan_of(const Gpu& gpu, const kernel::GatedDelta& call, const ForwardScratch& scratch) {
  return {scratch.factors, scratch.claimed, group_of(call), stages_for(gpu)};
}

Grid scan_grid(const Gpu& gpu) {
  return {blocks(gpu.multiprocessors), kTeams * kTeamThreads, kTeams * stages_for(gpu) * sizeof(Stage<Bf16>)};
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
    launch(context, delta_scan_kernel<T>, scan_grid(context.gpu), call, scratch.runs,
           plan_of(context.gpu, call, scratch));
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
    launch(context, delta_backward_scans_kernel<T>, scan_grid(context.gpu), call, scratch,
           plan_of(context.gpu, forward, scratch.forward));
  });
  enqueue_span_gradients(context, call, scratch);
  enqueue_gate_gradients(context, call, scratch);
}

}  // namespace ferrule::cuda
