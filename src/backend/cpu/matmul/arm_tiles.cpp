#include "backend/cpu/matmul/arm_products.h"

#ifdef __aarch64__

#include <arm_neon.h>
#include <hwy/base.h>

// A tile keeps 12 vectors of a run's integer sums and 12 of a group's float sums in registers, which leaves 8 for
// operands. So each step takes only 8 bytes of the depth: four vectors of the panel, and a row or two of the strip.
namespace ferrule::cpu::arm {
namespace {

constexpr int kSteps = kRunCols / 8;
constexpr int64_t kPieceBytes = kRunCols / 2;
constexpr int64_t kPieceStep = kStripRows * kPieceBytes;

template <int kRows>
using Sums = float32x4_t[kRows][2];

HWY_INLINE int8x16_t load_factors(const IntegerTile& tile, int step, int index) {
  return vreinterpretq_s8_u8(vld1q_u8(tile.factors + 16 * (4 * step + index)));
}

// The piece of the strip that a step's bytes lie in, from a row on.
HWY_INLINE const int8_t* piece_of(const IntegerTile& tile, int step, int row) {
  return reinterpret_cast<const int8_t*>(tile.values) + step / 2 * kPieceStep + row * kPieceBytes;
}

HWY_INLINE void next_run(IntegerTile& tile) {
  tile.values += kStripRows * kRunCols;
  tile.factors += kPanelCols * kRunCols;
  tile.a_scales += kStripRows;
}

// Adds a group's sums to the tile's, with b's scales and biases, and moves on to the next group.
template <int kRows>
HWY_INLINE void finish_group(IntegerTile& tile, const Sums<kRows>& of_group, bool has_biases) {
  HWY_UNROLL(2)
  for (int i = 0; i < 2; ++i) {
    const float32x4_t scales = vld1q_f32(tile.b_groups + 4 * i);
    float32x4_t sums[kRows];
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) {
      sums[row] = vfmaq_f32(vld1q_f32(tile.sums + row * kPanelCols + 4 * i), of_group[row][i], scales);
    }
    if (has_biases) {
      const float32x4_t biases = vld1q_f32(tile.b_groups + kPanelCols + 4 * i);
      HWY_UNROLL(6)
      for (int row = 0; row < kRows; ++row) sums[row] = vfmaq_n_f32(sums[row], biases, tile.a_sums[row]);
    }
    HWY_UNROLL(6)
    for (int row = 0; row < kRows; ++row) vst1q_f32(tile.sums + row * kPanelCols + 4 * i, sums[row]);
  }
  tile.a_sums += kStripRows;
  tile.b_groups += 2 * kPanelCols;
}

HWY_PUSH_ATTRIBUTES("+dotprod")

template <int kRows>
HWY_NOINLINE void sdot_tile(const IntegerTile& whole, bool has_biases, Lookahead& ahead) {
  IntegerTile tile = whole;
  if (!tile.resume) std::fill_n(tile.sums, kRows * kPanelCols, 0.0F);
  for (int64_t group = 0; group < tile.groups; ++group) {
    ahead.fetch();
    Sums<kRows> of_group;
    HWY_UNROLL(12)
    for (int i = 0; i < 2 * kRows; ++i) of_group[i / 2][i % 2] = vdupq_n_f32(0);
    int64_t runs = tile.group_runs;
    do {
      int32x4_t dots[kRows][2];
      HWY_UNROLL(12)
      for (int i = 0; i < 2 * kRows; ++i) dots[i / 2][i % 2] = vdupq_n_s32(0);
      HWY_UNROLL(4)
      for (int step = 0; step < kSteps; ++step) {
        HWY_UNROLL(6)
        for (int row = 0; row < kRows; ++row) {
          const int8x8_t a = vld1_s8(piece_of(tile, step, row) + step % 2 * 8);
          HWY_UNROLL(2)
          for (int i = 0; i < 2; ++i) {
            dots[row][i] = vdotq_lane_s32(dots[row][i], load_factors(tile, step, i), a, 0);
            dots[row][i] = vdotq_lane_s32(dots[row][i], load_factors(tile, step, 2 + i), a, 1);
          }
        }
      }
      HWY_UNROLL(12)
      for (int i = 0; i < 2 * kRows; ++i) {
        float32x4_t& sum = of_group[i / 2][i % 2];
        sum = vfmaq_n_f32(sum, vcvtq_f32_s32(dots[i / 2][i % 2]), tile.a_scales[i / 2]);
      }
      next_run(tile);
    } while (--runs != 0);
    finish_group<kRows>(tile, of_group, has_biases);
  }
}

HWY_POP_ATTRIBUTES
HWY_PUSH_ATTRIBUTES("+i8mm")

// Until a group ends, [pair][i] has columns 4 * (i % 2) + 2 * (i / 2) and the next, each for the pair's two rows.
template <int kRows>
HWY_NOINLINE void smmla_tile(const IntegerTile& whole, bool has_biases, Lookahead& ahead) {
  constexpr int kPairs = kRows / 2;
  IntegerTile tile = whole;
  if (!tile.resume) std::fill_n(tile.sums, kRows * kPanelCols, 0.0F);
  for (int64_t group = 0; group < tile.groups; ++group) {
    ahead.fetch();
    float32x4_t paired[kPairs][4];
    HWY_UNROLL(12)
    for (int i = 0; i < 4 * kPairs; ++i) paired[i / 4][i % 4] = vdupq_n_f32(0);
    int64_t runs = tile.group_runs;
    do {
      int32x4_t dots[kPairs][4];
      HWY_UNROLL(12)
      for (int i = 0; i < 4 * kPairs; ++i) dots[i / 4][i % 4] = vdupq_n_s32(0);
      HWY_UNROLL(4)
      for (int step = 0; step < kSteps; ++step) {
        HWY_UNROLL(3)
        for (int pair = 0; pair < kPairs; ++pair) {
          const int8x16_t a = vld1q_s8(piece_of(tile, step, 2 * pair) + step % 2 * 16);
          HWY_UNROLL(4)
          for (int i = 0; i < 4; ++i) dots[pair][i] = vmmlaq_s32(dots[pair][i], load_factors(tile, step, i), a);
        }
      }
      HWY_UNROLL(3)
      for (int pair = 0; pair < kPairs; ++pair) {
        const float32x2_t scales = vld1_f32(tile.a_scales + 2 * pair);
        HWY_UNROLL(4)
        for (int i = 0; i < 4; ++i) {
          paired[pair][i] = vfmaq_f32(paired[pair][i], vcvtq_f32_s32(dots[pair][i]), vcombine_f32(scales, scales));
        }
      }
      next_run(tile);
    } while (--runs != 0);
    Sums<kRows> of_group;
    HWY_UNROLL(6)
    for (int i = 0; i < 2 * kPairs; ++i) {
      of_group[i / 2 * 2][i % 2] = vuzp1q_f32(paired[i / 2][i % 2], paired[i / 2][2 + i % 2]);
      of_group[i / 2 * 2 + 1][i % 2] = vuzp2q_f32(paired[i / 2][i % 2], paired[i / 2][2 + i % 2]);
    }
    finish_group<kRows>(tile, of_group, has_biases);
  }
}

HWY_POP_ATTRIBUTES

}  // namespace

void multiply_with_sdot(const IntegerTile& tile, int64_t rows, bool has_biases, Lookahead& ahead) {
  (rows <= 2 ? sdot_tile<2> : rows <= 4 ? sdot_tile<4> : sdot_tile<kStripRows>)(tile, has_biases, ahead);
}

void multiply_with_smmla(const IntegerTile& tile, int64_t rows, bool has_biases, Lookahead& ahead) {
  (rows <= 2 ? smmla_tile<2> : rows <= 4 ? smmla_tile<4> : smmla_tile<kStripRows>)(tile, has_biases, ahead);
}

void pair_rows(const Tensor& strip) {
  auto* const end = strip.as<uint8_t>() + strip.bytes();
  for (auto* pieces = strip.as<uint8_t>(); pieces != end; pieces += 2 * kPieceBytes) {
    const uint64x2_t even = vreinterpretq_u64_u8(vld1q_u8(pieces));
    const uint64x2_t odd = vreinterpretq_u64_u8(vld1q_u8(pieces + kPieceBytes));
    vst1q_u8(pieces, vreinterpretq_u8_u64(vzip1q_u64(even, odd)));
    vst1q_u8(pieces + kPieceBytes, vreinterpretq_u8_u64(vzip2q_u64(even, odd)));
  }
}

}  // namespace ferrule::cpu::arm

#endif
