#pragma once

#include <array>

#include "backend/cpu/recurrent/chunk_matrices.h"
#include "backend/cpu/recurrent/recurrence.h"

// The gated delta rule in its chunked form, which turns the recurrence over a chunk's tokens into GEMMs.
//
// X = [K; Q] stacks the chunk's keys and queries as they are stored, so that they are exact operands. Their L2 norms go
// into `scales`, as [-1 / |k|; 1 / (|q| sqrt(key_dim))]. With S the state before the chunk, and * scaling rows:
//
//   mix          = scales * (the decay from token j to token i) (X K')[i][j], for j < i in K's half and j <= i in Q's
//   [R - V; out] = (scales * the decay from the start) * X S + mix W
//   W            = (beta / |k|) * R, which forward substitution solves together with R
//   next S       = (the whole decay) S + K' (the decay to the end * W)
//
// Decays are products of factors of at most 1, so nothing overflows however strong they are.
namespace ferrule::cpu {

constexpr int64_t kDeltaChunk = 32;

// One token's gates in one value head.
struct DeltaGates {
  DeltaGates() = default;
  DeltaGates(const kernel::GatedDelta& call, int64_t row, int64_t head, float rate);

  float beta = 0;
  float log_decay = 0;
  float step_input = 0;  // a + dt_bias
};

inline float decay_rate(const kernel::GatedDelta& call, int64_t head) { return std::exp(call.a_log.as<float>()[head]); }

// One thread's chunk of one key head, and of one of its value heads at a time. The forward and backward passes share
// these steps. Matrices have the current chunk's size.
struct DeltaChunk {
  DeltaChunk(Carver& carver, const kernel::GatedDelta& call);

  int64_t size() const { return rows.size(); }
  Tensor keys() const { return x.row_range(0, size()); }
  // The chunk's rows of one value head, of a tensor like v.
  Tensor head_of(const Tensor& tensor) const {
    return tensor.row_range(rows.first, size()).col_range(value_head * writes.cols, writes.cols);
  }

  // Sets x, scales and grams. Without queries these have only K's half.
  void load_keys(const kernel::GatedDelta& call, Range chunk_rows, int64_t key_head, bool with_queries);
  // Sets the gates, the decays, weights and mix.
  void load_gates(const kernel::GatedDelta& call, int64_t head);
  // Copies the state to `snapshot`, an operand, and sets reads and writes. R goes to `residuals`. The state is left
  // decayed to the chunk's end.
  void solve(const kernel::GatedDelta& call, const Tensor& state, const Tensor& snapshot, const Tensor& residuals,
             const Lookahead& ahead = {}) const;
  // After solve(), each of these in any order.
  void store_output(const kernel::GatedDelta& call) const;
  void add_writes(const Tensor& state, const Lookahead& ahead = {}) const;

  // Row by row, totals[i] += the sum of mix[i][j] * solved[j] over K's half, and solved[i] = strengths[i] * totals[i].
  // The transposed form goes from the last row to the first.
  void substitute(const Tensor& totals, const Tensor& solved, bool transposed) const;

  bool pairs = false;
  Range rows{};
  int64_t value_head = 0;
  SmallGemm gemm;
  Tensor x;        // an operand
  Tensor grams;    // X K'
  Tensor weights;  // mix without the grams
  Tensor mix;
  Tensor reads;           // X S
  Tensor writes;          // W
  Tensor mixed;           // like W
  Tensor square_operand;  // like mix
  Tensor value_operand;   // like W
  std::array<DeltaGates, kDeltaChunk> gates;
  std::array<float, 2 * kDeltaChunk> scales{};
  std::array<float, 2 * kDeltaChunk> read_scales{};  // scales * the decay from the start
  std::array<float, kDeltaChunk> strengths{};        // beta / |k|
  std::array<float, kDeltaChunk> to_end{};
  float whole_decay = 1;
};

}  // namespace ferrule::cpu
