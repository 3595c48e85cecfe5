#pragma once

#include <cstring>

#include "backend/cpu/sequences.h"

// The rows of a paged KV cache. A row's heads are numbered through its keys and then its values.
namespace ferrule::cpu {

inline bool is_quantized(const Tensor& cache) { return cache.dtype == DType::U8; }

inline std::byte* scale_address(const Tensor& cache, int64_t row, const Heads& heads, int64_t head) {
  return cache.address(row, round_up<int64_t>(2 * heads.keys * heads.size, 4) + 4 * head);
}

inline float scale_of(const Tensor& cache, int64_t row, const Heads& heads, int64_t head) {
  float scale = 0;
  std::memcpy(&scale, scale_address(cache, row, heads, head), sizeof(scale));
  return scale;
}

void store_in_cache(const kernel::PagedAttention& call, const Team& team);

// One head of some rows in a float type: where it lies, or decoded into the first rows of `room`.
Tensor cached_head(const Tensor& rows, const Heads& heads, int64_t head, const Tensor& room);

}  // namespace ferrule::cpu
