#pragma once

#include "backend/cpu/team.h"
#include "backend/kernels/matmul.h"

// a b' for an `a` so short that reading b is most of the work, as in decoding. b is read once, where it lies.
namespace ferrule::cpu {

constexpr int64_t kFewRows = 24;

void multiply_few_rows(const kernel::Matmul& call, const Team& team);
// Of the call's first few rows.
size_t few_rows_scratch_bytes(const kernel::Matmul& call, int threads);

}  // namespace ferrule::cpu
