// The words of tiles.h, in vectors. Highway includes this once for each instruction set.
#if defined(FERRULE_CPU_WORDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_WORDS_INL_H
#undef FERRULE_CPU_WORDS_INL_H
#else
#define FERRULE_CPU_WORDS_INL_H
#endif

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// Arm's instruction rounds to odd, which errs by up to one unit in float32's last place instead of a half.
constexpr bool kHasPairs = HWY_ARCH_X86 ? HWY_NATIVE_DOT_BF16 : HWY_TARGET == HWY_NEON_BF16;
constexpr bool kHas32Registers = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3);

// Pairs travel in float vectors, as bits.
template <bool kPairs>
HWY_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  if constexpr (kPairs && kHasPairs) {
    const hn::Repartition<hwy::bfloat16_t, FloatTag> halves;
    Floats unused = zeros();
    return hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(halves, a), hn::BitCast(halves, b), sum, unused);
  } else {
    return hn::MulAdd(a, b, sum);
  }
}

using Square = Floats[kLanes];

// Interleaving the two halves log2(lanes) times transposes a square.
HWY_INLINE void transpose(Square& square) {
  HWY_UNROLL(4)
  for (size_t round = 0; round < hwy::CeilLog2(kLanes); ++round) {
    Square next;
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = hn::InterleaveWholeLower(kFloats, square[i], square[i + kLanes / 2]);
      next[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, square[i], square[i + kLanes / 2]);
    }
    HWY_UNROLL(16)
    for (int64_t i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Lane i gets vector i's lanes combined, in far fewer steps than reducing each vector by itself.
template <class Combine>
HWY_INLINE Floats reduce_each(Square& square, const Combine& combine) {
  HWY_UNROLL(4)
  for (size_t round = 1; round <= hwy::CeilLog2(kLanes); ++round) {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kLanes >> round; ++i) {
      square[i] = combine(hn::ConcatEven(kFloats, square[2 * i + 1], square[2 * i]),
                          hn::ConcatOdd(kFloats, square[2 * i + 1], square[2 * i]));
    }
  }
  return square[0];
}

HWY_INLINE Floats sums_of(Square& square) {
  return reduce_each(square, [](Floats a, Floats b) HWY_ATTR { return hn::Add(a, b); });
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
