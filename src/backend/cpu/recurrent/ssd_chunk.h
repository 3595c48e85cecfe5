#pragma once

#include <array>

#include "backend/cpu/recurrent/chunk_matrices.h"
#include "backend/cpu/recurrent/recurrence.h"

// Mamba-2's selective scan in its chunked form, SSD (state space duality), which turns the recurrence over a chunk's
// tokens into GEMMs. With S the state before the chunk, and * scaling rows:
//
//   mix    = (the decay from token j to token i) (C B')[i][j] step[j] for j <= i, plus skip on the diagonal
//   out    = the decay from the start * C S + mix X
//   next S = (the whole decay) S + B' ((step * the decay to the end) * X)
//
// Decays are products of factors of at most 1, so nothing overflows however strong they are.
namespace ferrule::cpu {

constexpr int64_t kSsdChunk = 32;

inline float decay_rate(const kernel::SelectiveScan& call, int64_t head) {
  return std::exp(call.a_log.as<float>()[head]);
}

// What softplus turns into a token's step.
inline float step_input(const kernel::SelectiveScan& call, int64_t row, int64_t head) {
  return element_of(call.dt, row, head) + call.dt_bias.as<float>()[head];
}

// One thread's chunk of one group, and of one of its heads at a time. The forward and backward passes share these
// steps. Matrices have the current chunk's size.
struct SsdChunk {
  SsdChunk(Carver& carver, const kernel::SelectiveScan& call);

  int64_t size() const { return rows.size(); }
  // The chunk's rows of the head, of a tensor like x; and of the group, of a tensor like b.
  Tensor head_of(const Tensor& tensor) const {
    return tensor.row_range(rows.first, size()).col_range(head * operand.cols, operand.cols);
  }
  Tensor group_of(const Tensor& tensor) const {
    return tensor.row_range(rows.first, size()).col_range(group * b.cols, b.cols);
  }

  // Sets b, and if the chunk `is_read` also c and grams.
  void load_group(const kernel::SelectiveScan& call, Range chunk_rows, int64_t group_index, bool is_read);
  // Sets the steps, the decays, and if the chunk is read also mix.
  void load_head(const kernel::SelectiveScan& call, int64_t head_index);
  // state += B' (writes * X)
  void add_writes(const kernel::SelectiveScan& call, const Tensor& state, const Lookahead& ahead = {}) const;

  bool pairs = false;
  bool has_reads = false;
  Range rows{};
  int64_t group = 0;
  int64_t head = 0;
  SmallGemm gemm;
  Tensor b;  // an operand, as is c
  Tensor c;
  Tensor grams;    // C B'
  Tensor decays;   // from token j to token i, and 0 above the diagonal
  Tensor mix;      // an operand
  Tensor operand;  // like a head of x, as are the next two in float32
  Tensor recalled;
  Tensor mixed;
  std::array<float, kSsdChunk> steps{};
  std::array<float, kSsdChunk> from_start{};
  std::array<float, kSsdChunk> to_end{};
  std::array<float, kSsdChunk> writes{};  // steps * to_end
  float whole_decay = 1;
};

}  // namespace ferrule::cpu
