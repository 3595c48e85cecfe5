#pragma once

#include "backend/cpu/matmul/integer_products.h"
#include "backend/cpu/matmul/lookahead.h"

namespace ferrule::cpu {

// One task's part of a product.
struct IntegerBlock {
  kernel::Matmul call;
  Tensor values;  // its rows of a in strips, as are the groups
  Tensor groups;
  uint8_t* factors;  // room, as are the next two
  float* b_groups;
  float* sums;
  int64_t slice;  // of the depth: whole groups
  IntegerUnit unit;
};

// A strip of a's rows times a panel of b's, over a slice of the depth.
struct IntegerTile {
  const std::byte* values;  // run after run
  const float* a_scales;    // [runs, strip]
  const float* a_sums;      // [groups, strip]
  const uint8_t* factors;   // [words, panel, 4]
  const float* b_groups;    // [groups, scales and biases, panel]
  int64_t groups;
  int64_t group_runs;
  float* sums;  // [strip, panel]
  bool resume;  // the sums hold the earlier slices
};

// Intel's matrix unit, which Highway cannot reach. It takes the panels of AVX-512 with VNNI.
namespace amx {

constexpr int64_t kStripRows = 16;
constexpr int64_t kPanelCols = 32;

// Whether the processor has it, and the system lets us use it. The rest is only for then.
bool usable();

// A thread multiplies between these two.
void begin();
void end();

// In a run of the strip, each row's values lie together.
void multiply_affine(const IntegerTile& tile, Lookahead& ahead);
// For codes without biases, where a_sums has the excess of each run's dot products.
void multiply_with_excess(const IntegerTile& tile, Lookahead& ahead);

}  // namespace amx
}  // namespace ferrule::cpu
