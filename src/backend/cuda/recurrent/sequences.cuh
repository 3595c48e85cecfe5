#pragma once

#include "backend/cuda/packs.cuh"

// Cutting the rows of a kernel::Recurrence into pieces of at most `Rows`, with a count that the host knows.
//
// Packed sequences are cut at every multiple of `Rows`, so a piece may span several. Sequences with states are each cut
// from their own first row, so that their results do not depend on the rest of the batch.
namespace ferrule::cuda {

__host__ __device__ inline bool has_states(const kernel::Recurrence& sequences) {
  return sequences.states.data != nullptr;
}

// Whether each state may be moved four floats at a time.
inline bool has_aligned_states(const kernel::Recurrence& sequences) {
  return reinterpret_cast<uintptr_t>(sequences.states.data) % 16 == 0;
}

// An upper bound: some pieces may be empty.
template <int Rows>
int64_t piece_count(const kernel::Recurrence& sequences) {
  if (!has_states(sequences)) return ceil_div<int64_t>(sequences.positions.cols, Rows);
  return sequences.sources.cols + (sequences.max_queries <= Rows ? 0 : sequences.positions.cols / Rows);
}

// The number of the first piece of a sequence with a state. Its other pieces follow.
template <int Rows>
__device__ int first_piece(const kernel::Recurrence& sequences, int sequence) {
  return sequence + (sequences.max_queries <= Rows ? 0 : int_at(sequences.offsets, sequence) / Rows);
}

struct Piece {
  int first = 0;
  int rows = 0;  // 0 or less for an empty piece
  int sequence = 0;
  int begin = 0;  // the rows of that sequence; without states, all rows
  int end = 0;
};

template <int Rows>
__device__ Piece piece_at(const kernel::Recurrence& sequences, int index) {
  if (!has_states(sequences)) {
    const int tokens = static_cast<int>(sequences.positions.cols);
    return {.first = index * Rows, .rows = min(Rows, tokens - index * Rows), .end = tokens};
  }
  int low = sequences.max_queries <= Rows ? index : 0;
  for (int high = min(index + 1, static_cast<int>(sequences.sources.cols)); high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_piece<Rows>(sequences, middle) <= index ? low : high) = middle;
  }
  const int begin = int_at(sequences.offsets, low);
  const int end = int_at(sequences.offsets, low + 1);
  const int first = begin + (index - first_piece<Rows>(sequences, low)) * Rows;
  return {.first = first, .rows = min(Rows, end - first), .sequence = low, .begin = begin, .end = end};
}

__device__ inline const float* source_state(const kernel::Recurrence& sequences, int sequence) {
  return at<float>(sequences.states, int_at(sequences.sources, sequence));
}

__device__ inline float* target_state(const kernel::Recurrence& sequences, int sequence) {
  return at<float>(sequences.states, int_at(sequences.targets, sequence));
}

}  // namespace ferrule::cuda
