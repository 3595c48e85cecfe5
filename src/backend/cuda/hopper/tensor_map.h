#pragma once

#include <cuda.h>

#include "core/tensor.h"

// Descriptions of packed 16-bit matrices for Hopper's copy engine. It moves one box at a time, reads zeros
// outside the matrix, and writes nothing there. Rows of a box have 32 or 64 elements and are swizzled to match.
namespace ferrule::cuda {

// Coordinates are (column, row).
CUtensorMap box_map(const Tensor& matrix, int box_rows, int box_cols);

// Boxes side by side, which land one after the other. The matrix's width is a multiple of box_cols.
// Coordinates are (0, row, column / box_cols).
CUtensorMap strip_map(const Tensor& matrix, int box_rows, int box_cols, int boxes);

// For a matrix of bytes, whose rows start at multiples of 16. Rows of a swizzled box have 32 or 64 bytes.
CUtensorMap byte_map(const Tensor& matrix, int box_rows, int box_cols, bool swizzled);

}  // namespace ferrule::cuda
