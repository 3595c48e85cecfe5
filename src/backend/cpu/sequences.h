#pragma once

#include "backend/cpu/team.h"
#include "backend/kernels/attention.h"

// Where attention finds its sequences and heads.
namespace ferrule::cpu {

struct Heads {
  explicit Heads(const kernel::AttentionInputs& in)
      : size(in.head_dim), keys(in.k.cols / in.head_dim), group(in.q.cols / in.k.cols) {}

  Tensor of(const Tensor& tensor, int64_t head) const { return tensor.col_range(head * size, size); }

  int64_t size;
  int64_t keys;
  int64_t group;  // query heads to a key head
};

// Calls visit(first row, length) for each packed sequence, from the last to the first.
template <class Visit>
void for_each_sequence(const Tensor& positions, const Visit& visit) {
  for (int64_t end = positions.cols; end > 0;) {
    const int64_t length = positions.as<int32_t>()[end - 1] + int64_t{1};
    end -= length;
    visit(end, length);
  }
}

inline int64_t cache_row(const int32_t* blocks, int64_t position) {
  return blocks[position / kernel::kCacheBlockTokens] * kernel::kCacheBlockTokens +
         position % kernel::kCacheBlockTokens;
}

}  // namespace ferrule::cpu
