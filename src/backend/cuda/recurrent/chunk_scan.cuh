#pragma once

#include "backend/cuda/recurrent/chunks.cuh"

// Scans over chunks. A warp keeps 16 columns of a state in registers, transposed, so that each product's sums are the
// next one's factor without a trip through shared memory. A team of such warps scans a head or a part of one, and has
// two more warps that only move chunks in and out.
//
// The kernels are persistent, with one block of two teams on each multiprocessor. Smaller blocks would not do: a long
// sequence makes few scans, and the GPU may put two on one multiprocessor while others idle.
//
// A Form names the `Factors` of a chunk and head, the `kHeadDim` columns of a state, and the `kCols` that a team takes.
namespace ferrule::cuda {

constexpr int kMovingWarps = 2;
constexpr int kMovers = kMovingWarps * kWarp;
constexpr int kTeams = 2;

template <class Form>
constexpr int kTeamWarps = kMovingWarps + Form::kCols / kFragment;
template <class Form>
constexpr int kScanThreads = kTeams * kTeamWarps<Form> * kWarp;
template <class Form>
constexpr int kHeadParts = Form::kHeadDim / Form::kCols;

// A thread's place in its block.
template <class Form>
struct Member {
  static constexpr int kTeamThreads = kTeamWarps<Form> * kWarp;

  int team = uniform_warp_index() / kTeamWarps<Form>;
  int thread = static_cast<int>(threadIdx.x) - team * kTeamThreads;
  int col = (uniform_warp_index() % kTeamWarps<Form> - kMovingWarps) * kFragment;  // a scanning warp's first

  __device__ bool moves() const { return col < 0; }
  __device__ void sync_team() const { asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(kTeamThreads) : "memory"); }
};

template <class Form, class T>
struct ChunkStage {
  Tile<T, kChunk, kDim> q;
  Tile<T, kChunk, kDim> k;
  Tile<T, kChunk, Form::kCols> values;  // the chunk's input, and then its result
  typename Form::Factors factors;
};

template <class Form>
Grid scan_grid(const Gpu& gpu) {
  constexpr size_t kStageBytes = sizeof(ChunkStage<Form, Bf16>);
  static_assert(kTeams * 2 * kStageBytes <= 98 * 1024, "consumer GPUs give a block little more");
  return {blocks(gpu.multiprocessors), kScanThreads<Form>, kTeams * stages_for(gpu) * kStageBytes};
}

// What all scans of a call share. States are read along the rows of q, and written along those of k.
template <class Form>
struct ScanPlan {
  Tensor q;
  Tensor k;
  ScanScratch<typename Form::Factors> scratch;
  int heads;
  int group;  // heads for each head of q and k
  int stages;
};

// The rows that a team scans for part of a head, from `begin` to `end`.
template <class Form>
struct ScanRows {
  int head;
  int first_col;  // of the team, in the head
  int begin;
  int end;
  int first_chunk;
  int first_row;  // of that chunk, which may lie before `begin`
  int limit;      // rows from here on do not exist, or belong to a sequence with chunks of its own

  __device__ static ScanRows of_run(const ScanPlan<Form>& plan, int run, int part) {
    const int begin = plan.scratch.runs.begins[run];
    return {.head = part / kHeadParts<Form>,
            .first_col = part % kHeadParts<Form> * Form::kCols,
            .begin = begin,
            .end = plan.scratch.runs.begins[run + 1],
            .first_chunk = begin / kChunk,
            .first_row = begin / kChunk * kChunk,
            .limit = static_cast<int>(plan.k.rows)};
  }

  __device__ static ScanRows of_sequence(const kernel::Recurrence& sequences, int sequence, int part) {
    const int begin = int_at(sequences.offsets, sequence);
    const int end = int_at(sequences.offsets, sequence + 1);
    return {.head = part / kHeadParts<Form>,
            .first_col = part % kHeadParts<Form> * Form::kCols,
            .begin = begin,
            .end = end,
            .first_chunk = first_piece<kChunk>(sequences, sequence),
            .first_row = begin,
            .limit = end};
  }
};

// Calls body(the pack in the tile, its row there, the pack in the tensor) for a mover's packs of a chunk.
template <class T, int Cols, class Body>
__device__ void for_each_moved_pack(int thread, Tile<T, kChunk, Cols>& tile, const Tensor& tensor, int first_row,
                                    int first_col, Body body) {
  constexpr int kRowPacks = Cols / kPack;
  constexpr int kRowsAtOnce = kMovers / kRowPacks;
  constexpr bool kEven = kMovers % kRowPacks == 0;
  const int row = thread / kRowPacks;
  const int col = thread % kRowPacks * kPack;
  T* outside = at<T>(tensor, first_row + row, first_col + col);
#pragma unroll
  for (int i = 0; i < kChunk; i += kRowsAtOnce, outside += kRowsAtOnce * tensor.stride) {
    if (kEven || (row < kRowsAtOnce && row + i < kChunk)) body(&tile.values[row + i][col], row + i, outside);
  }
}

// Calls body(index) in one team for each index below `count`. The first ones are spread over the multiprocessors, and
// the rest go to whichever team is free, which does not affect any result.
template <class Form, class Body>
__device__ void for_each_scan(const Member<Form>& member, const ScanPlan<Form>& plan, int count, Body body) {
  __shared__ int next[kTeams];
  const int teams = kTeams * gridDim.x;
  for (int index = member.team * gridDim.x + blockIdx.x; index < count; index = next[member.team]) {
    body(index);
    if (count <= teams) return;
    member.sync_team();
    if (member.thread == 0) next[member.team] = teams + atomicAdd(plan.scratch.claimed, 1);
    member.sync_team();
  }
}

// The scanning warps run work(stage, first row) for each chunk, with the chunk of `input` in stage.values. What they
// leave there goes to `output`.
template <bool Reversed, bool NeedsQueries, bool HasOutput, class T, class Form, class Work>
__device__ void for_each_chunk(const Member<Form>& member, const ScanPlan<Form>& plan, const ScanRows<Form>& scan,
                               const Tensor& input, const Tensor& output, Work work) {
  using Stage = ChunkStage<Form, T>;
  Stage* stages = &shared_as<Stage>() + member.team * plan.stages;
  const int steps = ceil_div(scan.end - scan.first_row, kChunk);
  const auto chunk_at = [&](int step) { return Reversed ? steps - 1 - step : step; };
  const auto row_at = [&](int step) { return scan.first_row + chunk_at(step) * kChunk; };
  const auto after = [&](int index) { return index + 1 < plan.stages ? index + 1 : 0; };
  const int key_col = scan.head / plan.group * kDim;
  const int value_col = scan.head * Form::kHeadDim + scan.first_col;
  const auto fetch_tile = [&](auto& tile, const Tensor& tensor, int first, int col) {
    for_each_moved_pack(member.thread, tile, tensor, first, col, [&](T* inside, int row, const T* outside) {
      fetch_pack(shared_address(inside), outside, row < scan.limit - first);
    });
  };
  // Copies out the stage's last result, and starts to fetch the chunk of `step`. A thread refills the packs that it has
  // itself copied out, so no barrier is needed in between.
  const auto exchange = [&](int step, Stage& stage) {
    if (step < steps) {
      fetch_tile(stage.k, plan.k, row_at(step), key_col);
      if (NeedsQueries) fetch_tile(stage.q, plan.q, row_at(step), key_col);
      const int64_t chunk = scan.first_chunk + chunk_at(step);
      fetch_struct<kMovers>(stage.factors, plan.scratch.factors + chunk * plan.heads + scan.head, member.thread);
    }
    if (HasOutput && step >= plan.stages) {
      const int first = row_at(step - plan.stages);
      const auto copy_out = [&](const T* inside, int row, T* outside) {
        const uint4 pack = *reinterpret_cast<const uint4*>(inside);
        if (first + row >= scan.begin && first + row < scan.end) *reinterpret_cast<uint4*>(outside) = pack;
      };
      for_each_moved_pack(member.thread, stage.values, output, first, value_col, copy_out);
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
__device__ inline Sums scaled_cols(Sums sums, const float* factors) {
#pragma unroll
  for (int i = 0; i < Sums::kCount; i += 2) {
    const auto pair = read_pack<2>(factors + Sums::col(i));
    sums[i] *= pair[0];
    sums[i + 1] *= pair[1];
  }
  return sums;
}

template <class Stage>
__device__ void put_transposed(Stage& stage, int fragment, int col, const Left& left) {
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

// Calls body(value, its offset in memory from the lane's first value).
template <int HeadDim, class Body>
__device__ void for_each_value(State& state, Body body) {
#pragma unroll
  for (int i = 0; i < kDimFragments * Sums::kCount; ++i) {
    const int fragment = i / Sums::kCount;
    const int value = i % Sums::kCount;
    body(state[fragment][value], (fragment * kFragment + value / 4 * 8 + value % 2) * HeadDim + Sums::half(value) * 8);
  }
}

// A forward call, for all sequences but those that have a state and only one row. advance(state, stage, the warp's
// first column) moves the state past a chunk, and replaces its input with its output.
template <class T, class Form, class Advance>
__device__ void scan_sequences(const ScanPlan<Form>& plan, const kernel::Recurrence& sequences, const Tensor& input,
                               const Tensor& output, Advance advance) {
  const Member<Form> member;
  const bool keeps = has_states(sequences);
  const int parts = plan.heads * kHeadParts<Form>;
  const int count = keeps ? static_cast<int>(sequences.sources.cols) : *plan.scratch.runs.count;
  for_each_scan(member, plan, parts * count, [&](int index) {
    const int sequence = index / parts;
    const auto scan = keeps ? ScanRows<Form>::of_sequence(sequences, sequence, index % parts)
                            : ScanRows<Form>::of_run(plan, sequence, index % parts);
    if (keeps && scan.end - scan.begin == 1) return;
    const int corner = (scan.head * kDim + Sums::col(0)) * Form::kHeadDim + scan.first_col + member.col + Sums::row(0);
    State state;
    if (keeps && !member.moves() && int_at(sequences.positions, scan.begin) != 0) {
      const float* source = source_state(sequences, sequence) + corner;
      for_each_value<Form::kHeadDim>(state, [&](float& value, int offset) { value = source[offset]; });
    }
    for_each_chunk<false, true, true, T>(member, plan, scan, input, output,
                                         [&](auto& stage, int) { advance(state, stage, member.col); });
    if (keeps && !member.moves()) {
      float* target = target_state(sequences, sequence) + corner;
      for_each_value<Form::kHeadDim>(state, [&](float value, int offset) { target[offset] = value; });
    }
  });
}

// One of a backward call's two scans.
struct Direction {
  const Tensor& input;
  const Tensor& output;
  StateStrip* saved;  // [spans, heads, the strips of a head]
};

// Even scans are of the gradient, and odd ones of the state. Where runs share a span, its first row's run saves the
// state, and its last row's run the gradient. Without `KeepsResult`, onward.output is not written.
template <class T, bool KeepsResult, class Form, class Advance, class Retreat>
__device__ void scan_both_ways(const ScanPlan<Form>& plan, const Direction& onward, const Direction& back,
                               Advance advance, Retreat retreat) {
  const Member<Form> member;
  const int parts = plan.heads * kHeadParts<Form>;
  for_each_scan(member, plan, 2 * parts * *plan.scratch.runs.count, [&](int index) {
    const auto scan = ScanRows<Form>::of_run(plan, index / 2 / parts, index / 2 % parts);
    const auto strip = [&](StateStrip* all, int row) {
      return all + (int64_t{row / kSpan} * plan.heads + scan.head) * (Form::kHeadDim / kFragment) +
             (scan.first_col + member.col) / kFragment;
    };
    State state;
    if (index % 2 == 0) {
      for_each_chunk<true, true, true, T>(member, plan, scan, back.input, back.output, [&](auto& stage, int row) {
        const int end = min(row + kChunk, scan.limit);
        const bool saves = (end % kSpan == 0 || end == scan.limit) && end <= scan.end;
        save<T>(saves ? strip(back.saved, row) : nullptr, state);
        retreat(state, stage, member.col);
      });
    } else {
      for_each_chunk<false, false, KeepsResult, T>(
          member, plan, scan, onward.input, onward.output, [&](auto& stage, int row) {
            save<T>(row % kSpan == 0 && row >= scan.begin ? strip(onward.saved, row) : nullptr, state);
            advance(state, stage, member.col);
          });
    }
  });
}

}  // namespace ferrule::cuda
