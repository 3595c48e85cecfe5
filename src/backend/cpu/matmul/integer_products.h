#pragma once

#include "backend/cpu/team.h"
#include "backend/kernels/matmul.h"

// a b' as integer dot products of b's codes with an `a` that is rounded to 8 bits in short runs along its rows. With
// a = s q and b = scale code + bias, a run adds s scale (q . code) + bias s sum(q).
//
// Each result sums its runs in one order, whatever the threads and whichever other rows of b the call has.
namespace ferrule::cpu {

inline bool multiplies_integers(const kernel::Matmul& call) {
  const WeightFormat& format = call.quantized_b.format;
  return call.may_quantize_a && call.transpose_b &&
         (format.mode == Quantization::MxFp4 || (format.has_biases() && (format.bits == 4 || format.bits == 8)));
}

// Values of a that share a scale. One outlier coarsens its whole run, and runs of 64 raise a small model's
// perplexity by 1%.
constexpr int64_t kRunCols = 32;

// Up to this many rows of a, b is read where it lies.
constexpr int64_t kFewIntegerRows = 6;

void multiply_integer_rows(const kernel::Matmul& call, const Team& team);
// Of the call's first few rows.
size_t integer_rows_scratch_bytes(const kernel::Matmul& call, int threads);

// For more rows, a few rows of b at a time are repacked into a panel.
void multiply_integer_tiles(const kernel::Matmul& call, const Team& team);
size_t integer_tiles_scratch_bytes(const kernel::Matmul& call, int threads);

}  // namespace ferrule::cpu
