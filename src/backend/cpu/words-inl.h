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

// Arm has such an instruction too, but it rounds to odd, and we have no machine to judge it on.
constexpr bool kHasPairs = HWY_ARCH_X86 && HWY_NATIVE_DOT_BF16;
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

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
