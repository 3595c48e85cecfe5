#pragma once

#include "backend/cuda/flash.cuh"

// What prefill and decode share.
namespace ferrule::cuda {

static_assert(kFlashTile == kernel::kCacheBlockTokens, "a tile of keys is a block of the cache");

inline int64_t sequences_of(const kernel::PagedAttention& call) { return call.offsets.cols - 1; }

// Reads the cache block that starts at position `key`, as far as position `last`.
template <class T, int Dim>
__device__ void fetch_block(KeyStage<T, Dim>& stage, const kernel::PagedAttention& call, int sequence, int key_head,
                            int key, int last) {
  const int dim = static_cast<int>(call.in.head_dim);
  const T* keys = at<T>(call.cache, cache_row(call, sequence, key), key_head * dim);
  stage.k.template fetch<kFlashThreads>(keys, call.cache.stride, last + 1 - key, dim);
  stage.v.template fetch<kFlashThreads>(keys + call.in.k.cols, call.cache.stride, last + 1 - key, dim);
}

__device__ inline KeyRange range_at(const kernel::AttentionInputs& in, int position) {
  return {position - reach(in, position), position};
}

__device__ inline int block_start(int position) { return position / kFlashTile * kFlashTile; }

// For calls that fit the tensor cores, with at most one new token in each sequence.
void enqueue_decode(Context& context, const kernel::PagedAttention& call);

}  // namespace ferrule::cuda
