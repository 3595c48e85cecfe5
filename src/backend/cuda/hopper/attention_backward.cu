#include "backend/cuda/hopper/attention.h"
#include "backend/cuda/hopper/pieces.cuh"

// As in the portable kernel, some tasks own keys and make dk and dv, and the others own queries and make dq. Blocks
// stay for the whole launch, and draw their tasks from a counter, the longest first. The two blocks that share a sliced
// head must have the same tasks, so they take them in a fixed order.
namespace ferrule::cuda {
namespace groups {
namespace {

constexpr int kFeederRegisters = 40;
constexpr int kWorkerRegisters = 232;

// Rows that pass by at a time.
__host__ __device__ constexpr int step_rows(int head_dim) { return is_wide(head_dim) ? kGroupRows / 2 : kGroupRows; }

struct BackwardPlan : Plan {
  Tensor dout;
  Tensor dk;
  Tensor dv;
  const QueryFacts* facts;
  int* counter;
  int key_tasks;

  __device__ int tokens() const { return static_cast<int>(dout.rows); }
};

// A task that owns keys has no rows in its piece, whose keys then name its first key and the steps for each head.
// With wide heads the registers hold only one gradient, so split 0 makes dk and split 1 makes dv.
struct Task : Piece {
  __device__ bool owns_keys() const { return rows == 0; }
  __device__ bool makes_only_dv() const { return split == 1; }
};

// A stage holds q and dout, or k and v. The owned rows are the other pair.
template <class T, int Dim>
struct Memory {
  static constexpr int kStep = step_rows(Dim);
  static constexpr int kStages = is_wide(Dim) ? 2 : 4;
  using Passing = Boxes<T, kStep, block_cols(Dim)>;
  using Owned = Boxes<T, kTile, block_cols(Dim)>;
  using Place = Ring<kStages, 2 * Passing::kBytes, Task>;

  __device__ static Passing passing(const Place& place, int index) {
    return {place.address() + index * Passing::kBytes};
  }
  __device__ static Owned owned(const Place& place, int index) { return {place.address() + index * Owned::kBytes}; }
  __device__ static QueryFacts* facts(const Place& place) {
    __shared__ QueryFacts of_stage[kStages][kStep];
    return of_stage[place.stage];
  }
};

// The whole feeding group calls this.
template <int Dim>
__device__ Task draw_task(const BackwardPlan& plan, int turn) {
  constexpr int kStep = step_rows(Dim);
  const int index = is_sliced(Dim) ? task_in_turn<Dim>(turn) : draw_number(plan.counter, turn);
  if (index >= plan.key_tasks) return {find_piece<kStep>(plan, index - plan.key_tasks)};
  const int tile = index / key_passes(Dim);
  Task task{{.key_head = tile % plan.heads.keys,
             .split = index % key_passes(Dim),
             .keys = {tile / plan.heads.keys * kTile, 0}}};
  for (int found = kWarp; found == kWarp; task.keys.tiles += found) {
    const int token = task.keys.key + (task.keys.tiles + lane_index()) * kStep;
    found =
        __popc(__ballot_sync(kAllLanes, token < plan.tokens() && plan.facts[token].first_key < task.keys.key + kTile));
  }
  return task;
}

template <class T, int Dim>
__device__ void feed(const BackwardPlan& plan, typename Memory<T, Dim>::Place ring) {
  using Tiles = Memory<T, Dim>;
  constexpr int kStep = step_rows(Dim);
  const kernel::AttentionInputs& in = plan.call.in;
  const int dim = plan.heads.dim;
  const int col = first_block_col<Dim>();
  for (int turn = 0;; ++turn) {
    const Task task = draw_task<Dim>(plan, turn);
    const auto feed_owned = [&] {
      const auto place = ring.owned(turn);
      place.announce(task);
#pragma unroll 1
      for (int i = 0; i < (is_wide(Dim) && task.makes_only_dv() ? 1 : 2) && task.keys.tiles > 0; ++i) {
        if (!task.owns_keys()) {
          task.fetch(plan, i == 0 ? in.q : plan.dout, Tiles::owned(place, i), col);
          continue;
        }
        for (int part = 0; part < 2; ++part) {
          Tiles::owned(place, i).fetch(part, i == 0 ? in.k : in.v, task.keys.key + part * kGroupRows,
                                       plan.tokens() - task.keys.key, task.key_head, dim, col);
        }
      }
      place.filled().arrive_after_fetches();
    };
    if (task.keys.tiles == 0) {
      feed_owned();
      return finish_fetches();
    }
    // The owned rows have to wait for the last task's end, so a first step goes before them.
    const int heads = task.owns_keys() ? plan.heads.group : 1;
#pragma unroll 1
    for (int step = 0; step < heads * task.keys.tiles; ++step) {
      const int head = task.key_head * heads + step / task.keys.tiles;
      const int row = task.keys.key + step % task.keys.tiles * kStep;
      const int rows = (task.owns_keys() ? plan.tokens() : task.last_key + 1) - row;
      const auto stage = ring.take();
      stage.await_room();
      Tiles::passing(stage, 0).fetch(0, task.owns_keys() ? in.q : in.k, row, rows, head, dim, col);
      Tiles::passing(stage, 1).fetch(0, task.owns_keys() ? plan.dout : in.v, row, rows, head, dim, col);
      if (const int own = threadIdx.x; task.owns_keys() && own < kStep) {
        fetch_pack(shared_address(Tiles::facts(stage) + own), plan.facts + int64_t{head} * plan.tokens() + row + own,
                   own < rows);
      }
      stage.filled().arrive_after_fetches();
      if (step == 0) feed_owned();
    }
  }
}

template <class T, int Dim>
class Worker {
  using Tiles = Memory<T, Dim>;
  using Place = typename Tiles::Place;
  static constexpr int kStep = step_rows(Dim);
  static constexpr int kStepParts = kStep / kFragment;

 public:
  __device__ Worker(const BackwardPlan& plan, Place ring) : plan_(plan), ring_(ring) {}

  __device__ void run() {
    for (int turn = 0;; ++turn) {
      const Place owned = ring_.owned(turn);
      owned.await_rows();
      const Task task = ring_.signals->task;
      if (task.keys.tiles == 0) return;
      if (!task.owns_keys()) {
        query_gradients(task, owned);
      } else if constexpr (is_wide(Dim)) {
        task.makes_only_dv() ? key_gradients<false, true>(task, owned) : key_gradients<true, false>(task, owned);
      } else {
        key_gradients<true, true>(task, owned);
      }
      other_half_.meet(turn);
    }
  }

 private:
  __device__ int group() const { return warp_ / 4; }

  // Waits for the stage. If is_seen(), calls use() with the scores and, if `Both`, the gradients of the probabilities.
  template <bool Both, class IsSeen, class Use>
  __device__ void take_step(const Place& owned, bool is_last, IsSeen is_seen, Use use) {
    const Place stage = ring_.take();
    stage.await_rows();
    if (is_seen(stage)) {
      Sums scores[kStepParts];
      Sums gradients[kStepParts];
      Tiles::passing(stage, 0).multiply_with(Tiles::owned(owned, 0), group(), scores);
      if constexpr (Both) Tiles::passing(stage, 1).multiply_with(Tiles::owned(owned, 1), group(), gradients);
      await_products<0>(scores);
      if constexpr (Both) pin(gradients);
      if (is_last) owned.release();
      if constexpr (Both) {
        other_half_.add_up(scores, gradients);
      } else {
        other_half_.add_up(scores);
      }
      use(stage, scores, gradients);
    } else if (is_last) {
      owned.release();
    }
    __syncwarp();
    stage.release();
  }

  template <bool MakesDk, bool MakesDv>
  __device__ void key_gradients(const Task& task, const Place& owned) {
    const int group_key = task.keys.key + group() * kGroupRows;
    const int warp_key = task.keys.key + warp_ * kFragment;
    const int end = task.keys.key + task.keys.tiles * kStep;
    Sums dk[block_cols(Dim) / kFragment];
    Sums dv[block_cols(Dim) / kFragment];
    int token = task.keys.key;
#pragma unroll 1
    for (int left = task.keys.tiles * plan_.heads.group; left > 0; --left) {
      const auto is_seen = [&](const Place& stage) {
        const int first = __shfl_sync(kAllLanes, Tiles::facts(stage)->first_key, 0);
        return token >= group_key && first < group_key + kGroupRows;
      };
      // Queries past the last token are all zeros, and add nothing.
      take_step<MakesDk>(owned, left == 1, is_seen, [&](const Place& stage, auto& scores, auto& gradients) {
        Left probabilities[kStepParts];
        Left dscores[kStepParts];
#pragma unroll
        for (int n = 0; n < kStepParts; ++n) {
#pragma unroll
          for (int i = 0; i < Sums::kCount; ++i) {
            const int col = n * kFragment + Sums::col(i);
            const QueryFacts query = Tiles::facts(stage)[col];
            const bool seen = KeyRange{query.first_key, token + col}.holds(warp_key + Sums::row(i));
            differentiate(scores[n][i], gradients[n][i], query, seen, plan_.call.in.scale);
          }
          probabilities[n] = scores[n].template rounded<T>();
          dscores[n] = gradients[n].template rounded<T>();
        }
        if constexpr (MakesDv) Tiles::passing(stage, 1).add_weighted(probabilities, dv);
        if constexpr (MakesDk) Tiles::passing(stage, 0).add_weighted(dscores, dk);
        await_products<0>(MakesDk ? dk : dv);
        if constexpr (MakesDk && MakesDv) pin(dv);
      });
      token = token + kStep < end ? token + kStep : task.keys.key;
    }
    const auto write = [&](const auto& sums, float factor, const Tensor& target) {
      write_rows(ring_.passage(), sums, factor,
                 at<T>(target, warp_key + lane_index() % kFragment, task.key_head * plan_.heads.dim + col_),
                 plan_.tokens() - warp_key, plan_.heads.dim - col_);
    };
    if constexpr (MakesDk) write(dk, plan_.call.in.scale, plan_.dk);
    if constexpr (MakesDv) write(dv, 1, plan_.dv);
  }

  __device__ void query_gradients(const Task& task, const Place& owned) {
    const int first = warp_ * kFragment;
    QueryFacts queries[2];
    int tokens[2];
    for (int half = 0; half < 2; ++half) {
      const int row = first + Sums::row_of_half(half);
      tokens[half] = task.token(plan_, row);
      queries[half] = plan_.facts[int64_t{task.head(plan_, row)} * plan_.tokens() + tokens[half]];
    }
    const int group_last = __shfl_sync(kAllLanes, task.token(plan_, (group() + 1) * kGroupRows - 1), 0);
    Sums dq[block_cols(Dim) / kFragment];
#pragma unroll 1
    for (int step = 0; step < task.keys.tiles; ++step) {
      const int key = task.keys.key + step * kStep;
      const auto is_seen = [&](const Place&) { return key <= group_last; };
      take_step<true>(
          owned, step + 1 == task.keys.tiles, is_seen, [&](const Place& stage, auto& scores, auto& gradients) {
#pragma unroll
            for (int n = 0; n < kStepParts; ++n) {
#pragma unroll
              for (int i = 0; i < Sums::kCount; ++i) {
                const QueryFacts& query = queries[Sums::half(i)];
                const bool seen =
                    KeyRange{query.first_key, tokens[Sums::half(i)]}.holds(key + n * kFragment + Sums::col(i));
                differentiate(scores[n][i], gradients[n][i], query, seen, plan_.call.in.scale);
              }
            }
            Left dscores[kStepParts];
            round_all<T>(gradients, dscores);
            Tiles::passing(stage, 0).add_weighted(dscores, dq);
            await_products<0>(dq);
          });
    }
    write_rows(ring_.passage(), dq, plan_.call.in.scale,
               task.start<T>(plan_, plan_.call.out, first + lane_index() % kFragment) + col_, task.rows - first,
               plan_.heads.dim - col_);
  }

  const BackwardPlan& plan_;
  Place ring_;
  const int warp_ = worker_index();
  const int col_ = first_block_col<Dim>();
  OtherHalf<Dim> other_half_{warp_, ring_.passage(), ring_.owned(0).address() + 2 * Tiles::Owned::kBytes};
};

template <class T, int Dim>
__global__ void __launch_bounds__(kThreads, 1) group_backward_kernel(const __grid_constant__ BackwardPlan plan) {
  const auto ring = Memory<T, Dim>::Place::make();
  OtherHalf<Dim>::connect();
  begin_kernel();
  if (worker_index() < 0) {
    give_up_registers<kFeederRegisters>();
    feed<T, Dim>(plan, ring);
  } else {
    claim_registers<kWorkerRegisters>();
    Worker<T, Dim>(plan, ring).run();
  }
  OtherHalf<Dim>::disconnect();
}

}  // namespace
}  // namespace groups

void attend_on_hopper(Context& context, const kernel::AttentionBackward& call, const QueryFacts* facts, int* counter) {
  using namespace groups;
  BackwardPlan plan{packed_plan(call.forward.in, call.dq), call.dout, call.dk, call.dv, facts, counter};
  plan.key_tasks = ceil_div<int>(call.dout.rows, kTile) * plan.heads.keys * key_passes(plan.heads.dim);
  const int64_t tasks = plan.key_tasks + count_pieces(plan.call);
  with_head_size(call.forward.in, [&]<class T>(T, auto dim) {
    using Tiles = Memory<T, dim()>;
    launch(context, group_backward_kernel<T, dim()>,
           OtherHalf<dim()>::grid(context, tasks, Tiles::Place::bytes(2 * Tiles::Owned::kBytes)), plan);
  });
}

}  // namespace ferrule::cuda
