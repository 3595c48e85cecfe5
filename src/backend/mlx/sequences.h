#pragma once

#include "backend/mlx/lazy_memory.h"

namespace ferrule::mlx {

// Neighbouring sequences of one length, which MLX takes as a batch.
struct SequenceGroup {
  Piece sequences;
  int64_t first_row;
  int64_t length;
  bool is_new;  // they start at position 0

  Piece rows() const { return {first_row, sequences.count * length}; }
  // Some tokens of each sequence: all, unless the group has only one.
  Piece rows(Piece tokens) const { return {first_row + tokens.first, sequences.count * tokens.count}; }
};

// Without offsets, the sequences are whole and packed end to end. `bytes_of` gives the cost of one by its length, and a
// group of several fits half a batch.
std::vector<SequenceGroup> group_sequences(LazyMemory& memory, const Tensor& positions, const Tensor& offsets,
                                           const std::function<size_t(int64_t length)>& bytes_of);

}  // namespace ferrule::mlx
