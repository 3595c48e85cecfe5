// The softmax of a row of logits. Highway includes this once for each instruction set.
#if defined(FERRULE_CPU_LOGITS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_LOGITS_INL_H
#undef FERRULE_CPU_LOGITS_INL_H
#else
#define FERRULE_CPU_LOGITS_INL_H
#endif

#include <algorithm>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

// A cap of 0 is none.
HWY_INLINE Floats soft_capped(Floats x, float cap) { return cap == 0 ? x : hn::Mul(splat(cap), tanh_or_nan(x, cap)); }

// The derivative of soft_capped(), from its result.
HWY_INLINE Floats soft_cap_slope(Floats capped, float cap) {
  const Floats tanh = hn::Mul(capped, splat(1 / cap));
  return hn::NegMulAdd(tanh, tanh, splat(1));
}

// Lanes past the end are -infinity.
HWY_INLINE Floats load_logits(const Row& logits, int64_t col, float soft_cap = 0) {
  const Floats values = soft_capped(logits.load(col), soft_cap);
  if (HWY_LIKELY(col + kLanes <= logits.size())) return values;
  return hn::IfThenElse(hn::FirstN(kFloats, logits.size() - col), values, hn::Neg(hn::Inf(kFloats)));
}

struct Softmax {
  float largest;
  float divisor;  // the sum of exp(logit - largest); NaN if a logit is NaN or +infinity
};

inline float largest_of(const Row logits) {
  Floats peaks = hn::Neg(hn::Inf(kFloats));
  for (int64_t i = 0; i < logits.size(); i += kLanes) peaks = hn::Max(peaks, load_logits(logits, i));
  return hn::ReduceMax(kFloats, peaks);
}

// With a `scale`, the divisor is that of exp(scale * (logit - largest)). Both are of the logits after their soft cap.
inline Softmax softmax_of(const Row logits, float scale = 1, float soft_cap = 0) {
  const float largest = hn::GetLane(soft_capped(splat(largest_of(logits)), soft_cap));
  // In blocks, lest a lane that holds the largest term round away the many small ones.
  constexpr int64_t kBlock = 64 * kLanes;
  double divisor = 0;
  for (int64_t first = 0; first < logits.size(); first += kBlock) {
    Floats sum = zeros();
    for (int64_t i = first; i < std::min(logits.size(), first + kBlock); i += kLanes) {
      sum = hn::Add(sum, exp_or_nan(hn::Mul(splat(scale), hn::Sub(load_logits(logits, i, soft_cap), splat(largest)))));
    }
    divisor += sum_of(sum);
  }
  return {largest, static_cast<float>(divisor)};
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
