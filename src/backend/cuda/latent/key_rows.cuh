#pragma once

#include "backend/cuda/attention/attention.cuh"

namespace ferrule::cuda {

// The keys that one token sees or was given, numbered from 0 in rising position.
struct TokenKeys {
  __device__ TokenKeys(const kernel::KeyRows& keys, int token, const Tensor& choices = {})
      : size(int_at(keys.positions, token) + 1), first_token(token + 1 - size) {
    if (keys.block_table.data != nullptr) {
      const int sequence = sequence_of({.offsets = keys.offsets}, token);
      first_token = int_at(keys.offsets, sequence);
      blocks = at<int32_t>(keys.block_table, sequence);
    }
    if (choices.data != nullptr && size > choices.cols) {
      chosen = at<int32_t>(choices, token);
      size = static_cast<int>(choices.cols);
    }
  }

  // These give -1 past the last key.
  __device__ int position(int key) const {
    if (key >= size) return -1;
    return chosen == nullptr ? key : chosen[key];
  }
  __device__ int64_t row_at(int position) const {
    constexpr unsigned kBlock = kernel::kCacheBlockTokens;
    if (position < 0) return -1;
    return blocks == nullptr ? first_token + position : int64_t{blocks[position / kBlock]} * kBlock + position % kBlock;
  }
  __device__ int64_t row(int key) const { return row_at(position(key)); }

  int size;
  int first_token;  // of its sequence in the call
  const int32_t* blocks = nullptr;
  const int32_t* chosen = nullptr;
};

}  // namespace ferrule::cuda
