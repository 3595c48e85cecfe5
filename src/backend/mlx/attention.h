#pragma once

#include "backend/kernels/attention.h"
#include "backend/mlx/sequences.h"

// What attention over packed sequences and over a cache share. Arrays are [sequences, heads, tokens, head_dim].
namespace ferrule::mlx {

struct KeysAndValues {
  array keys;
  array values;
};

constexpr int64_t first_visible(int64_t position, int64_t window) {
  return window == 0 ? 0 : std::max<int64_t>(0, position + 1 - window);
}

// Of [sequences, tokens, heads, head_dim], and back.
array swap_heads_and_tokens(const array& values);
array read_heads(LazyMemory& memory, const Tensor& rows, int64_t sequences, int64_t head_dim);

// Attends the group's queries, whose first is at `position`, in chunks. `read` gives a range of positions.
void attend(LazyMemory& memory, const kernel::AttentionInputs& in, const SequenceGroup& group, int64_t position,
            const std::function<KeysAndValues(Piece positions)>& read, const Tensor& out);
// Its fixed_bytes(), for queries that see so many keys at most.
size_t attention_bytes(const kernel::AttentionInputs& in, int64_t keys, const Options& options);

// Of float32 scores [..., key heads, query heads of each, queries, keys]. `sinks` has an entry for each query head.
array softmax_with_sinks(const array& scores, const std::optional<array>& sinks);

}  // namespace ferrule::mlx
