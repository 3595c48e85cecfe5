// The elements of a KV cache, in vectors. Highway includes this once for each instruction set.
#if defined(FERRULE_CPU_CACHE_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_CACHE_ROWS_INL_H
#undef FERRULE_CPU_CACHE_ROWS_INL_H
#else
#define FERRULE_CPU_CACHE_ROWS_INL_H
#endif

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// U8 stands for signed codes, which come without their scale.
template <DType kType>
HWY_INLINE Floats load_cached(const std::byte* source) {
  if constexpr (kType != DType::U8) return load_vector(source, kType);
  const auto codes = hn::LoadU(hn::Rebind<int8_t, FloatTag>(), reinterpret_cast<const int8_t*>(source));
  return hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<FloatTag>(), codes));
}

template <DType kType>
HWY_NOINLINE Floats load_cached_part(const std::byte* source, int64_t bytes) {
  HWY_ALIGN std::array<std::byte, sizeof(Floats)> buffer{};
  std::memcpy(buffer.data(), source, bytes);
  return load_cached<kType>(buffer.data());
}

// Lanes past the end are zero.
template <DType kType>
HWY_INLINE Floats load_cached(const std::byte* source, int64_t bytes_left) {
  if (HWY_LIKELY(bytes_left >= kLanes * static_cast<int64_t>(size_of(kType)))) return load_cached<kType>(source);
  return load_cached_part<kType>(source, bytes_left);
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
