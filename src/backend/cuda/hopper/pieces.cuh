#pragma once

#include "backend/cuda/attention/paged.cuh"
#include "backend/cuda/hopper/boxes.cuh"
#include "backend/cuda/hopper/halves.cuh"

// How Hopper's attention shares out the queries.
namespace ferrule::cuda::groups {

struct Plan {
  kernel::PagedAttention call;  // for packed sequences, without cache, offsets and block table
  Tensor log_sum_exp;           // only for those
  Heads heads;
  Partials partials;

  __device__ bool is_paged() const { return call.cache.data != nullptr; }
};

// A tile of rows with a split of their keys. Rows run through the query heads that share a key head, token by token.
struct Piece {
  int sequence;
  int first_token;  // of the sequence
  int shift;        // from a token to the number of its own key
  int first_row;
  int rows;
  int key_head;
  int split;
  KeyTiles keys;  // no tiles once the work is done
  int last_key;

  // Rows past the last one repeat it.
  __device__ int token(const Plan& plan, int row) const {
    return first_token + static_cast<unsigned>(first_row + min(row, rows - 1)) / plan.heads.group;
  }
  __device__ int head(const Plan& plan, int row) const {
    return key_head * plan.heads.group + static_cast<unsigned>(first_row + min(row, rows - 1)) % plan.heads.group;
  }
  __device__ KeyRange range(const Plan& plan, int row) const {
    const int own = token(plan, row);
    return {first_key(plan.call.in, own) + shift, own + shift};
  }
  // In a tensor that is shaped like the queries.
  template <class T>
  __device__ T* start(const Plan& plan, const Tensor& tensor, int row) const {
    return at<T>(tensor, token(plan, row), head(plan, row) * plan.heads.dim);
  }

  template <class T, int Dim>
  __device__ void fetch(const Plan& plan, const Tensor& tensor, const Boxes<T, kTile, Dim>& target, int col) const {
#pragma unroll 2
    for (int pass = 0; pass < target.kPasses; ++pass) {
      fetch_pack(target.own_place(pass), start<T>(plan, tensor, target.own_row(pass)) + col + target.own_pack() * kPack,
                 target.is_own(pass, rows, plan.heads.dim - col));
    }
  }
};

// A whole warp counts off the sequences' tiles. Within a sequence late ones come first, since they have the most to do.
template <int KeyTile>
__device__ Piece find_piece(const Plan& plan, int index) {
  const kernel::PagedAttention& call = plan.call;
  const int sequences = plan.is_paged() ? static_cast<int>(sequences_of(call)) : 1;
  const auto start_of = [&](int sequence) {
    return plan.is_paged() ? int_at(call.offsets, sequence) : sequence * static_cast<int>(call.out.rows);
  };
  const auto rows_of = [&](int sequence) { return (start_of(sequence + 1) - start_of(sequence)) * plan.heads.group; };
  int tile = index / plan.heads.keys / plan.partials.splits;
  for (int first = 0; first < sequences; first += kWarp) {
    int end = scan_lanes(first + lane_index() < sequences ? ceil_div(rows_of(first + lane_index()), kTile) : 0);
    const int passed = __popc(__ballot_sync(kAllLanes, end <= tile));
    end = __shfl_sync(kAllLanes, end, min(passed, kWarp - 1));
    if (passed == kWarp) {
      tile -= end;
      continue;
    }
    Piece piece{.sequence = first + passed,
                .first_token = start_of(first + passed),
                .first_row = (end - 1 - tile) * kTile,
                .key_head = index % plan.heads.keys,
                .split = index / plan.heads.keys % plan.partials.splits};
    piece.rows = min(rows_of(piece.sequence) - piece.first_row, kTile);
    if (plan.is_paged()) piece.shift = int_at(call.in.positions, piece.first_token) - piece.first_token;
    piece.last_key = piece.token(plan, kTile) + piece.shift;
    const int seen = piece.range(plan, 0).first;
    const int key = plan.is_paged() ? block_start(seen) : seen;
    piece.keys = KeyTiles{key, (piece.last_key - key) / KeyTile + 1}.share<KeyTile>(piece.split, plan.partials.splits);
    return piece;
  }
  return {};
}

inline Plan packed_plan(const kernel::AttentionInputs& in, const Tensor& out, const Tensor& log_sum_exp = {}) {
  return {{.in = in, .max_queries = out.rows, .out = out}, log_sum_exp, Heads(in)};
}

// At least as many as there are, without splits.
inline int64_t count_pieces(const kernel::PagedAttention& call) {
  const Heads heads(call.in);
  const int64_t sequences = call.offsets ? sequences_of(call) : 1;
  return heads.keys * std::min(ceil_div<int64_t>(call.out.rows * heads.group, kTile) + sequences - 1,
                               sequences * ceil_div<int64_t>(call.max_queries * heads.group, kTile));
}

}  // namespace ferrule::cuda::groups
