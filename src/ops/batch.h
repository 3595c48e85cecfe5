#pragma once

#include <span>
#include <vector>

#include "core/tensor.h"

namespace ferrule {

// Where the sequences of a generation batch keep their state; see kernel::PagedAttention and kernel::Recurrence.
struct PagedLayout {
  // Rows of the batch that a token mixer takes in one call, in this order. Decoding and prefill have kernels of their
  // own.
  struct Group {
    int64_t first_row = 0;
    int64_t rows = 0;
    Tensor offsets;
    std::vector<Tensor> block_tables;  // for each of the model's states; absent for a recurrent one
    int64_t max_queries = 0;
    int64_t max_context = 0;
    Tensor state_sources;  // the slots that recurrent states are read from and written to
    Tensor state_targets;
  };

  std::span<const Tensor> caches;  // for each of the model's states
  std::vector<Group> groups;
};

// Tokens packed end to end. Only token mixers look at more than their number.
struct Batch {
  Tensor ids;  // int32 [1, tokens], as are the positions
  Tensor positions;
  const PagedLayout* paged = nullptr;  // null when the batch holds whole sequences
  int64_t longest = 0;                 // if not 0, no whole sequence has more tokens
};

}  // namespace ferrule
