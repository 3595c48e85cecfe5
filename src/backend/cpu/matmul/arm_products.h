#pragma once

#include "backend/cpu/matmul/integer_tile.h"

// The inner loops of the integer GEMMs for Arm's dot-product (sdot) and i8mm (smmla) instructions. Highway has no
// target for either by itself, so they are written with intrinsics, and exist only in builds for Arm.
namespace ferrule::cpu::arm {

constexpr int64_t kStripRows = 6;
constexpr int64_t kPanelCols = 8;

// With sdot: sums = a b' for the few rows of a that integer_rows.cpp has rounded into `values` and `groups`.
void dot_codes(const Tensor& values, const Tensor& groups, const WeightMatrix& b, const Tensor& sums);

// At least the first `rows` rows of a tile. sdot takes the strips and panels of plain NEON.
void multiply_with_sdot(const IntegerTile& tile, int64_t rows, bool has_biases, Lookahead& ahead);

// smmla multiplies two rows of 8 bytes by two others. So a vector of the panel holds two words of two columns, and the
// strip has been through pair_rows().
void multiply_with_smmla(const IntegerTile& tile, int64_t rows, bool has_biases, Lookahead& ahead);

// Turns the pieces of every two rows, [a0 a1 | b0 b1] in halves of 8 bytes, into [a0 b0 | a1 b1].
void pair_rows(const Tensor& strip);

}  // namespace ferrule::cpu::arm
