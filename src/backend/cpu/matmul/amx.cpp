#include "backend/cpu/matmul/integer_tile.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#include <bit>

#include "core/os_amx.h"

#define FERRULE_AMX gnu::target("avx512f,amx-tile,amx-int8")

// Each run has scales of its own, so its dot products go through memory to the vector registers, which hold the sums.
// That is most of the work, and the matrix unit does the next runs meanwhile.
namespace ferrule::cpu::amx {
namespace {

constexpr int64_t kLanes = 16;
constexpr int64_t kRunWords = kRunCols / 4;
constexpr int64_t kWordStep = 4 * kPanelCols;

// Tile registers are not renamed, so runs use two sets in turn: 0 and 1 for dot products, 2 and 3 for a, 4 and 5 for b.
struct alignas(64) Shapes {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes = {64, 64, kRunCols, kRunCols, 64, 64};
  std::array<uint8_t, 16> rows = {kStripRows, kStripRows, kStripRows, kStripRows, kRunWords, kRunWords};
};
constexpr Shapes kShapes;

// A run is scaled this many runs after it was started, when its store has long finished.
constexpr int64_t kLag = 2;
constexpr uint64_t kStoredRuns = 4;

[[FERRULE_AMX, gnu::always_inline]] inline void start_run(const IntegerTile& tile, int64_t col, int64_t run) {
  const std::byte* values = tile.values + run * kStripRows * kRunCols;
  const uint8_t* factors = tile.factors + run * kRunWords * kWordStep + 4 * col;
  if (run % 2 == 0) {
    _tile_loadd(2, values, kRunCols);
    _tile_loadd(4, factors, kWordStep);
    _tile_zero(0);
    _tile_dpbsud(0, 2, 4);
  } else {
    _tile_loadd(3, values, kRunCols);
    _tile_loadd(5, factors, kWordStep);
    _tile_zero(1);
    _tile_dpbsud(1, 3, 5);
  }
}

[[FERRULE_AMX, gnu::always_inline]] inline void store_run(int64_t run, __m512i* dots) {
  if (run % 2 == 0) {  // NOLINT(bugprone-branch-clone): the register is part of the instruction
    _tile_stored(0, dots, sizeof(__m512i));
  } else {
    _tile_stored(1, dots, sizeof(__m512i));
  }
}

// One vector of the panel's columns.
template <bool kHasBiases>
[[FERRULE_AMX]] void multiply_columns(const IntegerTile tile, int64_t col, Lookahead& ahead) {
  __m512i dots[kStoredRuns][kStripRows];
  __m512 sums[kStripRows];
#pragma GCC unroll 16
  for (int row = 0; row < kStripRows; ++row) {
    sums[row] = tile.resume ? _mm512_load_ps(tile.sums + row * kPanelCols + col) : _mm512_setzero_ps();
  }
  const int64_t runs = tile.groups * tile.group_runs;
  const int group_shift = std::countr_zero(static_cast<uint64_t>(tile.group_runs));
  for (int64_t next = 0; next < runs + kLag; ++next) {
    if (next < runs) start_run(tile, col, next);
    if (next > 0 && next <= runs) store_run(next - 1, dots[(next - 1) % kStoredRuns]);
    const int64_t run = next - kLag;
    if (run < 0) continue;
    const int64_t group = run >> group_shift;
    const float* b_group = tile.b_groups + 2 * group * kPanelCols + col;
    const float* a_scales = tile.a_scales + run * kStripRows;
    const float* a_sums = tile.a_sums + group * kStripRows;
    const __m512 scales = _mm512_load_ps(b_group);
#pragma GCC unroll 16
    for (int row = 0; row < kStripRows; ++row) {
      __m512 dot = _mm512_cvtepi32_ps(dots[run % kStoredRuns][row]);
      if constexpr (!kHasBiases) dot = _mm512_sub_ps(dot, _mm512_set1_ps(a_sums[row]));
      sums[row] = _mm512_fmadd_ps(_mm512_mul_ps(dot, _mm512_set1_ps(a_scales[row])), scales, sums[row]);
    }
    if ((run + 1) >> group_shift == group) continue;
    if (col == 0) ahead.fetch();
    if constexpr (kHasBiases) {
      const __m512 biases = _mm512_load_ps(b_group + kPanelCols);
#pragma GCC unroll 16
      for (int row = 0; row < kStripRows; ++row) {
        sums[row] = _mm512_fmadd_ps(biases, _mm512_set1_ps(a_sums[row]), sums[row]);
      }
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < kStripRows; ++row) _mm512_store_ps(tile.sums + row * kPanelCols + col, sums[row]);
}

bool has_instructions() {
  constexpr unsigned kTilesAndBytes = 3U << 24;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTilesAndBytes) == kTilesAndBytes;
}

}  // namespace

bool usable() {
  static const bool kUsable = has_instructions() && os::permit_amx();
  return kUsable;
}

[[FERRULE_AMX]] void begin() { _tile_loadconfig(&kShapes); }
[[FERRULE_AMX]] void end() { _tile_release(); }

void multiply_affine(const IntegerTile& tile, Lookahead& ahead) {
  for (int64_t col = 0; col < kPanelCols; col += kLanes) multiply_columns<true>(tile, col, ahead);
}

void multiply_with_excess(const IntegerTile& tile, Lookahead& ahead) {
  for (int64_t col = 0; col < kPanelCols; col += kLanes) multiply_columns<false>(tile, col, ahead);
}

}  // namespace ferrule::cpu::amx

#else

namespace ferrule::cpu::amx {

bool usable() { return false; }
void begin() {}
void end() {}
void multiply_affine(const IntegerTile& /*tile*/, Lookahead& /*ahead*/) {}
void multiply_with_excess(const IntegerTile& /*tile*/, Lookahead& /*ahead*/) {}

}  // namespace ferrule::cpu::amx

#endif
