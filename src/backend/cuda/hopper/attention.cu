#include "backend/cuda/hopper/attention.h"
#include "backend/cuda/hopper/pieces.cuh"

// Blocks stay for the whole launch. Their two groups of workers take turns at the tensor cores, and each works out
// one tile's softmax while the last one's values are summed.
namespace ferrule::cuda {
namespace groups {
namespace {

constexpr int kFeederRegisters = 72;
constexpr int kWorkerRegisters = 216;

__host__ __device__ constexpr int tile_keys(int64_t head_dim) { return is_wide(head_dim) ? kGroupRows : kTile; }

// A stage holds a tile of keys or of values.
template <int Dim>
using KeyRing = Ring<is_wide(Dim) ? 4 : 5, tile_keys(Dim) * block_cols(Dim) * 2, Piece>;

template <class T, int Dim>
using Queries = Boxes<T, kTile, block_cols(Dim)>;

template <class T, int Dim>
class Feeder {
  static constexpr int kKeys = tile_keys(Dim);
  static constexpr int kBlocks = kKeys / kGroupRows;  // of the cache, in a tile
  using Rows = Boxes<T, kKeys, block_cols(Dim)>;

 public:
  __device__ Feeder(const Plan& plan, KeyRing<Dim> ring) : plan_(plan), ring_(ring) {}

  // Tiles come in the order in which they are used: values one step after their keys.
  __device__ void run() {
    for (int turn = 0;; ++turn) {
      const Piece piece = find_piece<kKeys>(plan_, task_in_turn<Dim>(turn));
      const int steps = 2 * piece.keys.tiles;
      if (steps > 0) feed(piece, 0, false);
      const KeyRing<Dim> queries = ring_.owned(turn);
      queries.announce(piece);
      if (steps > 0) piece.fetch(plan_, plan_.call.in.q, Queries<T, Dim>{queries.address()}, col_);
      queries.filled().arrive_after_fetches();
      if (steps == 0) return finish_fetches();
#pragma unroll 1
      for (int step = 2; step <= steps; ++step) {
        const bool values = step % 2 == 1 || step == steps;
        feed(piece, step / 2 - (values ? 1 : 0), values);
      }
      finish_decoding();
    }
  }

 private:
  __device__ void feed(const Piece& piece, int tile, bool values) {
    const kernel::PagedAttention& call = plan_.call;
    const int key = piece.keys.key + tile * kKeys;
    const int rows = piece.last_key + 1 - key;
    int64_t starts[kBlocks];
    for (int i = 0; i < kBlocks; ++i) {
      starts[i] = key + i * kGroupRows;
      if (plan_.is_paged() && i * kGroupRows < rows) starts[i] = cache_row(call, piece.sequence, key + i * kGroupRows);
    }
    const int head = piece.key_head + (values && plan_.is_paged() ? plan_.heads.keys : 0);
    const KeyRing<Dim> stage = ring_.take();
    stage.await_room();
    if (plan_.is_paged() && is_quantized(call.cache)) return feed_codes(stage, starts, rows, head);
    const Tensor& source = plan_.is_paged() ? call.cache : (values ? call.in.v : call.in.k);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i)
      Rows{stage.address()}.fetch(i, source, starts[i], rows, head, plan_.heads.dim, col_);
    stage.filled().arrive_after_fetches();
  }

  // Each pack's place first takes its codes, and is decoded while the next stage is on its way. Of the threads that
  // share rows, each reads the scale of one, into the spare half of a place.
  __device__ void feed_codes(const KeyRing<Dim>& stage, const int64_t (&starts)[kBlocks], int rows, int head) {
    const kernel::PagedAttention& call = plan_.call;
    const Rows target{stage.address()};
#pragma unroll
    for (int part = 0; part < kBlocks; ++part) {
      const int8_t* own = codes_at(call, starts[part] + Rows::own_row(0), head) + col_ + Rows::own_pack() * kPack;
#pragma unroll
      for (int i = 0; i < Rows::kGroupPasses; ++i, own += Rows::kPassRows * call.cache.stride) {
        const int pass = part * Rows::kGroupPasses + i;
        fetch_pack<kPack>(target.own_place(pass), own, Rows::is_own(pass, rows, plan_.heads.dim - col_));
      }
    }
    const int row = Rows::own_row(Rows::own_pack() % Rows::kPasses);
    fetch_pack<sizeof(float)>(
        target.own_place(0) + kPack,
        scale_at(call, (row < kGroupRows ? starts[0] : starts[kBlocks - 1]) + row % kGroupRows, head), row < rows);
    commit_fetches();
    decode_after<1>();
    undecoded_ = stage.stage;
  }

  template <int Pending>
  __device__ void decode_after() {
    if (undecoded_ < 0) return;
    const KeyRing<Dim> stage{{undecoded_}, ring_.base, ring_.signals};
    const Rows rows{stage.address()};
    await_own_fetches<Pending>();
    const float scale = __uint_as_float(pack_at(rows.own_place(0)).z);
    uint2 codes[Rows::kPasses];
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass)
      codes[pass] = reinterpret_cast<uint2&>(pack_at(rows.own_place(pass)));
#pragma unroll
    for (int pass = 0; pass < Rows::kPasses; ++pass) {
      pack_at(rows.own_place(pass)) = decoded_pack<T>(codes[pass], __shfl_sync(kAllLanes, scale, pass, Rows::kPasses));
    }
    publish_to_copy_engine();
    stage.filled().arrive();
  }

  __device__ void finish_decoding() {
    decode_after<0>();
    undecoded_ = -1;
  }

  const Plan& plan_;
  KeyRing<Dim> ring_;
  const int col_ = first_block_col<Dim>();
  int undecoded_ = -1;  // the stage that still holds codes
};

template <class T, int Dim>
class Worker {
  static constexpr int kKeys = tile_keys(Dim);
  static constexpr int kKeyParts = kKeys / kFragment;
  using Rows = Boxes<T, kKeys, block_cols(Dim)>;
  using State = Softmax<block_cols(Dim)>;

 public:
  __device__ Worker(const Plan& plan, KeyRing<Dim> ring) : plan_(plan), ring_(ring) {}

  __device__ void run() {
    if (group() == 1) pass_turn();
    for (int turn = 0;; ++turn) {
      const KeyRing<Dim> queries = ring_.owned(turn);
      queries.await_rows();
      const Piece piece = ring_.signals->task;
      if (piece.keys.tiles == 0) break;
      State state;
      if (piece.split == 0) {
        state.start_with_sinks(plan_.call.in, [&](int row) { return piece.head(plan_, warp_ * kFragment + row); });
      }
      attend(state, piece, queries);
      write(state, piece);
      other_half_.meet(turn);
    }
    if (group() == 0) await_turn();
  }

 private:
  __device__ int group() const { return warp_ / 4; }
  __device__ void await_turn() const { sync_threads_at(1 + group(), 2 * kGroupThreads); }
  __device__ void pass_turn() const { arrive_at(2 - group(), 2 * kGroupThreads); }

  __device__ void attend(State& state, const Piece& piece, const KeyRing<Dim>& queries) {
    Sums scores[kKeyParts];
    Left weights[kKeyParts];
    KeyRing<Dim> keys = ring_.take();
    keys.await_rows();
    Rows{keys.address()}.multiply_with({queries.address()}, group(), scores);
    const WarpRanges ranges([&](int row) { return piece.range(plan_, warp_ * kFragment + row); });
    const auto weigh = [&](int tile) {
      keys.release();
      if (tile + 1 == piece.keys.tiles) queries.release();
      other_half_.add_up(scores);
      state.weigh(scores, piece.keys.key + tile * kKeys, ranges, plan_.call.in.scale);
      // Waiting for the next stage just here keeps the assembler from putting the softmax after the products' end.
      pin(scores);
      ring_.await_rows();
    };
    await_products<0>(scores);
    weigh(0);
    round_all<T>(scores, weights);
#pragma unroll 1
    for (int tile = 1; tile < piece.keys.tiles; ++tile) {
      keys = ring_.take();
      const KeyRing<Dim> values = ring_.take();
      await_turn();
      Rows{keys.address()}.multiply_with({queries.address()}, group(), scores);
      values.await_rows();
      Rows{values.address()}.add_weighted(weights, state.out);
      pass_turn();
      await_products<1>(scores);
      weigh(tile);
      await_products<0>(state.out);
      values.release();
      round_all<T>(scores, weights);
      state.fade_out();
    }
    const KeyRing<Dim> values = ring_.take();
    Rows{values.address()}.add_weighted(weights, state.out);
    await_products<0>(state.out);
    values.release();
    state.finish();
  }

  __device__ void write(const State& state, const Piece& piece) const {
    const int first = warp_ * kFragment;
    const int col = first_block_col<Dim>();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first + Sums::row_of_half(half);
      if (row >= piece.rows) continue;
      const int token = piece.token(plan_, row);
      const int head = piece.head(plan_, row);
      if (plan_.partials.splits > 1) {
        plan_.partials.put(token * plan_.heads.queries + head, piece.split, state, half, col);
      } else if (!plan_.is_paged() && lane_index() % 4 == 0 && col == 0) {
        *at<float>(plan_.log_sum_exp, head, token) = state.log2_sum_exp(half) / kLog2E;
      }
    }
    if (plan_.partials.splits > 1) return;
    write_rows(ring_.passage(), state.out, 1,
               piece.start<T>(plan_, plan_.call.out, first + lane_index() % kFragment) + col, piece.rows - first,
               plan_.heads.dim - col);
  }

  const Plan& plan_;
  KeyRing<Dim> ring_;
  const int warp_ = worker_index();
  OtherHalf<Dim> other_half_{warp_, ring_.passage(), ring_.owned(0).address() + Queries<T, Dim>::kBytes};
};

template <class T, int Dim>
__global__ void __launch_bounds__(kThreads, 1) group_attention_kernel(const __grid_constant__ Plan plan) {
  const auto ring = KeyRing<Dim>::make();
  OtherHalf<Dim>::connect();
  begin_kernel();
  if (worker_index() < 0) {
    give_up_registers<kFeederRegisters>();
    Feeder<T, Dim>(plan, ring).run();
  } else {
    claim_registers<kWorkerRegisters>();
    Worker<T, Dim>(plan, ring).run();
  }
  OtherHalf<Dim>::disconnect();
}

void attend(Context& context, const Plan& plan) {
  const int64_t pieces = count_pieces(plan.call) * plan.partials.splits;
  with_head_size(plan.call.in, [&]<class T>(T, auto dim) {
    launch(context, group_attention_kernel<T, dim()>,
           OtherHalf<dim()>::grid(context, pieces, KeyRing<dim()>::bytes(Queries<T, dim()>::kBytes)), plan);
  });
}

}  // namespace
}  // namespace groups

void attend_on_hopper(Context& context, const kernel::Attention& call) {
  groups::attend(context, groups::packed_plan(call.in, call.out, call.log_sum_exp));
}

void attend_on_hopper(Context& context, const kernel::PagedAttention& call) {
  const int64_t splits = quickest_splits(call, groups::count_pieces(call),
                                         context.gpu.multiprocessors / groups::team_blocks(call.in.head_dim),
                                         most_key_tiles(call, groups::tile_keys(call.in.head_dim), groups::kTile));
  const Partials partials = partials_in_scratch(context, call, splits);
  groups::attend(context, {call, {}, Heads(call.in), partials});
  merge_splits(context, call, partials);
}

}  // namespace ferrule::cuda
