#pragma once

#include "backend/cuda/packs.cuh"
#include "backend/cuda/slow_paths.h"

// What all attention kernels share.
namespace ferrule::cuda {

struct Heads {
  explicit Heads(const kernel::AttentionInputs& in)
      : dim(static_cast<int>(in.head_dim)),
        queries(static_cast<int>(in.q.cols / in.head_dim)),
        keys(static_cast<int>(in.k.cols / in.head_dim)),
        group(queries / keys) {}

  int dim;
  int queries;
  int keys;
  int group;  // query heads for each key head
};

// How many keys before its own a query at `position` sees.
__device__ inline int reach(const kernel::AttentionInputs& in, int position) {
  return in.window > 0 && position >= in.window ? static_cast<int>(in.window) - 1 : position;
}

__device__ inline bool has_sinks(const kernel::AttentionInputs& in) { return in.sinks.data != nullptr; }
__device__ inline float sink_of(const kernel::AttentionInputs& in, int head) { return *at<float>(in.sinks, 0, head); }

// The first row that a token of packed sequences sees. It never falls from one token to the next.
__device__ inline int first_key(const kernel::AttentionInputs& in, int token) {
  return token - reach(in, int_at(in.positions, token));
}

__device__ inline int64_t cache_row(const kernel::PagedAttention& call, int sequence, int position) {
  constexpr int kBlock = kernel::kCacheBlockTokens;
  return int64_t{*at<int32_t>(call.block_table, sequence, position / kBlock)} * kBlock + position % kBlock;
}

// The last sequence that starts at or before the token, which passes over empty ones.
__device__ inline int sequence_of(const kernel::PagedAttention& call, int token) {
  int first = 0;
  int end = static_cast<int>(call.offsets.cols) - 1;
  while (end - first > 1) {
    const int middle = (first + end) / 2;
    (int_at(call.offsets, middle) <= token ? first : end) = middle;
  }
  return first;
}

// What the backward pass needs to know about one head of one query. Scratch holds them as [heads, tokens].
struct alignas(16) QueryFacts {
  float log_sum_exp;
  float delta;  // out . dout
  int first_key;
};

// The tensor-core kernels pad a head to 64, 128, 256 or 512 elements.
template <class... Tensors>
bool fits_tensor_cores(const kernel::AttentionInputs& in, const Tensors&... others) {
  return is_half(in.q.dtype) && in.head_dim % kPack == 0 && in.scale > 0 && packed(in.q, in.k, in.v, others...);
}

// Heads of 256 leave room for less in registers and in shared memory, so their kernels take smaller steps.
__host__ __device__ constexpr bool is_wide(int64_t head_dim) { return head_dim > 128; }

// A warp's registers cannot hold the results for heads of 512, so their columns are shared out in slices.
__host__ __device__ constexpr bool is_sliced(int64_t head_dim) { return head_dim > 256; }

// In how many passes the backward kernels make a key's two gradients.
__host__ __device__ constexpr int key_passes(int64_t head_dim) { return is_wide(head_dim) ? 2 : 1; }

// Calls `body` with a value of the type, and the padded head size as a constant.
template <class Body>
void with_head_size(const kernel::AttentionInputs& in, Body body) {
  with_half(in.q.dtype, [&](auto type) {
    if (is_sliced(in.head_dim)) return body(type, std::integral_constant<int, 512>{});
    if (is_wide(in.head_dim)) return body(type, std::integral_constant<int, 256>{});
    in.head_dim <= 64 ? body(type, std::integral_constant<int, 64>{}) : body(type, std::integral_constant<int, 128>{});
  });
}

// Why a call that does not fit the tensor cores is slow.
inline std::string plain_attention_reason(const kernel::AttentionInputs& in) {
  return "attention with heads of " + std::to_string(in.head_dim) +
         " runs without tensor cores, which need aligned heads of a multiple of 8, and a positive scale";
}

// For any type, head size and alignment. The new keys must be in the cache already.
void attend_plainly(Context& context, const kernel::Attention& call);
void attend_plainly(Context& context, const kernel::PagedAttention& call);
void attend_plainly(Context& context, const kernel::AttentionBackward& call, const QueryFacts* facts);

}  // namespace ferrule::cuda
