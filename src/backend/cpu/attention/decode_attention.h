#pragma once

#include "backend/cpu/team.h"
#include "backend/kernels/attention.h"

// Paged attention for those sequences that have one new token, which the cache already holds.
namespace ferrule::cpu {

void decode_attention(const kernel::PagedAttention& call, const Team& team);
size_t decode_attention_scratch_bytes(const kernel::PagedAttention& call, int threads);

}  // namespace ferrule::cpu
