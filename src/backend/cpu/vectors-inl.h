// Float32 vectors over rows of any float type. Highway includes this once for each instruction set.
#if defined(FERRULE_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_VECTORS_INL_H
#undef FERRULE_CPU_VECTORS_INL_H
#else
#define FERRULE_CPU_VECTORS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <array>
#include <cstring>
#include <numbers>

#include "core/tensor.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
// Arrays of these are plain ones, since the members of std::array are not compiled for the instruction set.
using Floats = hn::Vec<FloatTag>;
constexpr FloatTag kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats zeros() { return hn::Zero(kFloats); }
HWY_INLINE float sum_of(Floats values) { return hn::ReduceSum(kFloats, values); }

// e^x = whole * (1 + fraction * slope), where `whole` is a power of two.
struct Exponential {
  HWY_INLINE explicit Exponential(Floats x) {
    // Adding this rounds to a whole number, and leaves it in the lowest bits with the bias of an exponent.
    const Floats shifter = splat(0x1.8p23F + 127);
    const Floats log2_e = splat(std::numbers::log2e_v<float>);
    const Floats shifted = hn::MulAdd(x, log2_e, shifter);
    fraction = hn::MulAdd(x, log2_e, hn::Sub(shifter, shifted));
    // The polynomial with the least relative error from 2^f on [-1/2, 1/2] that is exact at 0.
    slope = hn::MulAdd(splat(0.00132647272F), fraction, splat(0.00967151281F));
    slope = hn::MulAdd(slope, fraction, splat(0.0555073374F));
    slope = hn::MulAdd(slope, fraction, splat(0.240222421F));
    slope = hn::MulAdd(slope, fraction, splat(0.693146978F));
    whole = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<FloatTag>(), shifted)));
  }

  Floats whole;
  Floats fraction;
  Floats slope;
};

// For x <= 0, within a few units in the last place. Highway's own takes twice as long, and turns NaN into 0, which
// would hide a diverged run.
HWY_INLINE Floats exp_or_nan(Floats x) {
  const Exponential parts(x);
  const Floats power = hn::MulAdd(parts.slope, parts.fraction, splat(1));
  // Subnormal results are flushed.
  return hn::IfThenZeroElse(hn::Lt(x, splat(-87.3365F)), hn::Mul(power, parts.whole));
}

// tanh(x / cap), or NaN where x is not finite.
HWY_INLINE Floats tanh_or_nan(Floats x, float cap) {
  // tanh(y) = -m / (2 + m) for m = e^(-2y) - 1, which is computed without cancelling. Below e^-20 it rounds to -1.
  const Exponential parts(hn::Max(hn::Mul(hn::Abs(x), splat(-2 / cap)), splat(-20)));
  const Floats m = hn::MulAdd(hn::Mul(parts.slope, parts.fraction), parts.whole, hn::Sub(parts.whole, splat(1)));
  const Floats two_or_nan = hn::MulAdd(x, zeros(), splat(2));
  return hn::CopySign(hn::Div(m, hn::Add(two_or_nan, m)), x);
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_or_nan(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfNegativeThenElse(x, small, splat(1)), hn::Add(splat(1), small));
}

// The derivative of silu(x) = x * sigmoid(x).
HWY_INLINE Floats silu_slope(Floats x, Floats sigmoid_of_x) {
  return hn::Mul(sigmoid_of_x, hn::MulAdd(x, hn::Sub(splat(1), sigmoid_of_x), splat(1)));
}

HWY_INLINE Floats load_vector(const std::byte* source, DType dtype) {
  if (dtype == DType::F32) return hn::LoadU(kFloats, reinterpret_cast<const float*>(source));
  if (dtype == DType::BF16) {
    const hn::Rebind<hwy::bfloat16_t, FloatTag> halves;
    return hn::PromoteTo(kFloats, hn::LoadU(halves, reinterpret_cast<const hwy::bfloat16_t*>(source)));
  }
  const hn::Rebind<hwy::float16_t, FloatTag> halves;
  const Floats values = hn::PromoteTo(kFloats, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(source)));
  if constexpr (HWY_TARGET_IS_NEON || HWY_MAX_BYTES > 16) return values;
  // Where Highway emulates the conversion, it takes infinity and NaN for numbers from 65536 up.
  return hn::IfThenElse(hn::Ge(hn::Abs(values), splat(65536)), hn::Or(values, hn::Inf(kFloats)), values);
}

HWY_INLINE void store_vector(Floats values, std::byte* target, DType dtype) {
  if (dtype == DType::F32) {
    hn::StoreU(values, kFloats, reinterpret_cast<float*>(target));
  } else if (dtype == DType::BF16) {
    const hn::Rebind<hwy::bfloat16_t, FloatTag> halves;
    hn::StoreU(hn::DemoteTo(halves, values), halves, reinterpret_cast<hwy::bfloat16_t*>(target));
  } else {
    const hn::Rebind<hwy::float16_t, FloatTag> halves;
    hn::StoreU(hn::DemoteTo(halves, values), halves, reinterpret_cast<hwy::float16_t*>(target));
  }
}

// The ends of rows go through a buffer, out of line, which keeps the loops small.
inline HWY_NOINLINE Floats load_part(const std::byte* source, DType dtype, size_t bytes) {
  HWY_ALIGN std::array<std::byte, sizeof(Floats)> buffer{};
  std::memcpy(buffer.data(), source, bytes);
  return load_vector(buffer.data(), dtype);
}

inline HWY_NOINLINE void store_part(Floats values, std::byte* target, DType dtype, size_t bytes) {
  HWY_ALIGN std::array<std::byte, sizeof(Floats)> buffer{};
  store_vector(values, buffer.data(), dtype);
  std::memcpy(target, buffer.data(), bytes);
}

// A row of a tensor, as float32 vectors. The type is tested on each access: the branch always goes the same way, and
// a kernel is compiled once rather than once a type.
class Row {
 public:
  HWY_INLINE Row(const Tensor& tensor, int64_t row) : Row(tensor, row, 0, tensor.cols) {}
  HWY_INLINE Row(const Tensor& tensor, int64_t row, int64_t first, int64_t size)
      : data_(tensor ? tensor.address(row, first) : nullptr),
        size_(size),
        element_(static_cast<int64_t>(size_of(tensor.dtype))),
        dtype_(tensor.dtype) {}

  HWY_INLINE explicit operator bool() const { return data_ != nullptr; }
  HWY_INLINE int64_t size() const { return size_; }

  // Lanes past the end are zero.
  HWY_INLINE Floats load(int64_t col) const {
    if (HWY_LIKELY(col + kLanes <= size_)) return load_vector(data_ + col * element_, dtype_);
    return load_part(data_ + col * element_, dtype_, (size_ - col) * element_);
  }
  HWY_INLINE void store(int64_t col, Floats values) const {
    if (HWY_LIKELY(col + kLanes <= size_)) return store_vector(values, data_ + col * element_, dtype_);
    store_part(values, data_ + col * element_, dtype_, (size_ - col) * element_);
  }
  HWY_INLINE void add(int64_t col, Floats values) const { store(col, hn::Add(load(col), values)); }

 private:
  std::byte* data_;
  int64_t size_;
  int64_t element_;
  DType dtype_;
};

HWY_INLINE float dot(const Row& a, const Row& b) {
  Floats sum = zeros();
  for (int64_t i = 0; i < a.size(); i += kLanes) sum = hn::MulAdd(a.load(i), b.load(i), sum);
  return sum_of(sum);
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
