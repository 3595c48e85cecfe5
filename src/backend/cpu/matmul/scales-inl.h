// The scales and biases of a quantized matrix, in vectors. Highway includes this once for each instruction set.
#if defined(FERRULE_CPU_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_SCALES_INL_H
#undef FERRULE_CPU_SCALES_INL_H
#else
#define FERRULE_CPU_SCALES_INL_H
#endif

#include "backend/cpu/matmul/lookahead.h"
#include "backend/cpu/vectors-inl.h"
#include "core/weight_matrix.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

using IntTag = hn::RebindToSigned<FloatTag>;
using Ints = hn::Vec<IntTag>;
constexpr IntTag kInts;

using ByteTag = hn::Repartition<uint8_t, FloatTag>;
using Bytes = hn::Vec<ByteTag>;
constexpr ByteTag kBytes;
constexpr int64_t kVectorBytes = 4 * kLanes;

HWY_INLINE Ints splat_int(int32_t value) { return hn::Set(kInts, value); }

HWY_INLINE Floats e4m3_values(Ints codes) {
  const Ints magnitude = hn::And(codes, splat_int(127));
  const Floats normal = hn::BitCast(kFloats, hn::ShiftLeft<20>(hn::Add(magnitude, splat_int(960))));
  const Floats number = hn::ConvertTo(kFloats, magnitude);
  Floats values = hn::IfThenElse(hn::Lt(number, splat(8)), hn::Mul(number, splat(0x1p-9F)), normal);
  values = hn::IfThenElse(hn::Eq(number, splat(127)), hn::NaN(kFloats), values);
  return hn::CopySignToAbs(values, hn::BitCast(kFloats, hn::ShiftLeft<24>(codes)));
}

HWY_INLINE Floats e8m0_values(Ints codes) {
  // The first bit of the mantissa turns zero into 2^-127, and infinity into NaN.
  const auto is_special = hn::Or(hn::Eq(codes, splat_int(0)), hn::Eq(codes, splat_int(255)));
  return hn::BitCast(kFloats, hn::Or(hn::ShiftLeft<23>(codes), hn::IfThenElseZero(is_special, splat_int(1 << 22))));
}

// A matrix's scales, or its biases.
class GroupValues {
 public:
  HWY_INLINE GroupValues(const Tensor& plane, Quantization mode)
      : plane_(plane),
        element_(static_cast<int64_t>(size_of(plane.dtype))),
        end_(plane ? plane.address(plane.rows - 1, plane.cols) : nullptr),
        mode_(mode) {}

  HWY_INLINE void prefetch_after(int64_t row, int64_t group) const { prefetch(address(row, group) + kPrefetchBytes); }

  // Those of a row's groups from `group` on. Lanes past the row's end are zero.
  HWY_INLINE Floats load(int64_t row, int64_t group) const {
    const std::byte* source = address(row, group);
    // Rows are often shorter than a vector, so reading on into the next one must be the quick way.
    HWY_ALIGN std::array<std::byte, kVectorBytes> last;
    if (HWY_UNLIKELY(end_ - source < kLanes * element_)) {
      last = {};
      std::memcpy(last.data(), source, end_ - source);
      source = last.data();
    }
    const auto in_row = hn::FirstN(kFloats, std::min(kLanes, plane_.cols - group));
    if (plane_.dtype != DType::U8) return hn::IfThenElseZero(in_row, load_vector(source, plane_.dtype));
    const hn::Rebind<uint8_t, FloatTag> bytes;
    const Ints codes = hn::PromoteTo(kInts, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(source)));
    return hn::IfThenElseZero(in_row, mode_ == Quantization::NvFp4 ? e4m3_values(codes) : e8m0_values(codes));
  }

 private:
  static constexpr int64_t kPrefetchBytes = 256;

  HWY_INLINE const std::byte* address(int64_t row, int64_t group) const {
    return plane_.data + (row * plane_.stride + group) * element_;
  }

  Tensor plane_;
  int64_t element_;
  const std::byte* end_;
  Quantization mode_;
};

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
