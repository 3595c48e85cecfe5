#pragma once

#include "core/tensor.h"

namespace ferrule::kernel {

constexpr int64_t kMaxHeadDim = 512;

// Causal attention of q [tokens, heads * head_dim] on k and v [tokens, kv_heads * head_dim].
// Query head h reads key head h / (heads / kv_heads).
struct AttentionInputs {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor positions;  // int32 [1, tokens]: each token's place in its sequence
  int64_t head_dim = 0;
  float scale = 1;
  int64_t window = 0;  // if not 0, a query sees only this many keys, its own included
  // Optional, float32 [1, heads]: attention sinks. Each is one more score in its head's softmax, which is not scaled
  // and has no value.
  Tensor sinks;
  bool operator==(const AttentionInputs&) const = default;
};

// Over whole sequences packed end to end: token t's sequence starts at row t - positions[t]. So one
// captured graph serves any mix of lengths, and a padding token is a sequence of its own.
struct Attention {
  AttentionInputs in;
  Tensor out;          // like q
  Tensor log_sum_exp;  // out, float32 [heads, tokens], contiguous: the natural log of each softmax's divisor, sink
                       // included
  bool operator==(const Attention&) const = default;
};

struct AttentionBackward {
  Attention forward;
  Tensor dout;
  Tensor dq;  // out, as are dk and dv
  Tensor dk;
  Tensor dv;
  Tensor dsinks;  // optional, float32, added to
  bool operator==(const AttentionBackward&) const = default;
};

constexpr int64_t kCacheBlockTokens = 64;

// A cache of type uint8 is quantized. Its row has [k | v] as int8 codes, then a float32 scale for each head of k and of
// v, then padding. A head's scale is its largest magnitude / 127, and a code is value / scale rounded to nearest.
// Attention sees code * scale, which may be rounded to q's type, also for the new tokens.
constexpr int64_t quantized_cache_cols(int64_t width, int64_t head_dim) {
  return round_up<int64_t>(round_up<int64_t>(width, 4) + 4 * (width / head_dim), 16);
}

// Stores the new tokens' [k | v] in the cache, then attends over all that their sequences have cached.
// Sequence s owns rows offsets[s] up to offsets[s + 1], perhaps none, at consecutive positions. Position p of it is
// row block_table[s][p / kCacheBlockTokens] * kCacheBlockTokens + p % kCacheBlockTokens of the cache.
// Cache rows past a sequence's end may hold anything, NaN too. So may the blocks that lie wholly before the window of
// its first new token: their entries in the table are valid blocks, but no longer its own.
// Layers that share their keys and values store the same rows again.
struct PagedAttention {
  AttentionInputs in;
  Tensor cache;             // [blocks * kCacheBlockTokens, k.cols + v.cols], of k's type; or quantized
  Tensor offsets;           // int32 [1, sequences + 1]; the last is the number of tokens
  Tensor block_table;       // int32 [sequences, blocks that a sequence may have]
  int64_t max_queries = 0;  // no sequence has more new tokens; 1 when decoding
  int64_t max_context = 0;  // no position reaches this
  Tensor out;
  bool operator==(const PagedAttention&) const = default;
};

}  // namespace ferrule::kernel
