// The arithmetic of integer_products.h. Highway includes this once for each instruction set.
#if defined(FERRULE_CPU_INTEGERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef FERRULE_CPU_INTEGERS_INL_H
#undef FERRULE_CPU_INTEGERS_INL_H
#else
#define FERRULE_CPU_INTEGERS_INL_H
#endif

#include <numeric>

#include "backend/cpu/matmul/integer_products.h"
#include "backend/cpu/matmul/scales-inl.h"
#include "backend/cpu/matmul/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {

enum class Codes : uint8_t { Affine4, Affine8, E2m1 };

// x86 multiplies unsigned bytes by signed ones: in fours with VNNI, and without it in pairs that saturate at 16 bits.
// Arm multiplies signed bytes in fours.
constexpr bool kMixesSigns = HWY_ARCH_X86;
constexpr bool kSumsPairs = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3_DL;

// How one kind of code becomes the bytes that this instruction set multiplies.
template <Codes kCodes>
struct Arithmetic {
  // Stored bytes give this many vectors of factors: the even columns' and the odd ones', or all in order.
  static constexpr int kPlanes = kCodes == Codes::Affine8 ? 1 : 2;
  // A factor is the code's value, doubled for E2M1, plus this.
  static constexpr int kOffset = kCodes == Codes::E2m1      ? (kMixesSigns ? 12 : 0)
                                 : kCodes == Codes::Affine8 ? (kMixesSigns && !kSumsPairs ? 0 : -128)
                                                            : 0;
  // Biases make up for the offset. Without them it is taken out of each integer sum, so that zero weights give zero.
  static constexpr bool kHasBiases = kCodes != Codes::E2m1;
  static constexpr bool kHasExcess = !kHasBiases && kOffset != 0;
  // Small factors are summed in 16 bits, which have room for kNarrowSums calls of add_products().
  static constexpr bool kNarrow = kSumsPairs && kCodes != Codes::Affine8;
  static constexpr int kNarrowSums = kCodes == Codes::E2m1 ? 4 : 8;

  static HWY_INLINE Bytes factors(Bytes stored, int plane) {
    if constexpr (kCodes == Codes::Affine8) return kOffset == 0 ? stored : hn::Xor(stored, hn::Set(kBytes, 128));
    const Bytes codes = plane == 0 ? hn::And(stored, hn::Set(kBytes, 15)) : hn::ShiftRight<4>(stored);
    if constexpr (kCodes == Codes::Affine4) return codes;
    alignas(16) static constexpr std::array<uint8_t, 16> kTable = [] {
      std::array<uint8_t, 16> table{};
      for (uint32_t code = 0; code < 16; ++code) {
        table[code] = static_cast<uint8_t>(static_cast<int>(2 * e2m1_value(code)) + kOffset);
      }
      return table;
    }();
    return hn::TableLookupBytes(hn::LoadDup128(kBytes, kTable.data()), codes);
  }

  struct Groups {
    Floats scales;
    Floats biases;
  };

  // What turns factors into weights, for a row's groups from `group` on.
  static HWY_INLINE Groups groups(const GroupValues& scales, const GroupValues& biases, int64_t row, int64_t group) {
    if constexpr (!kHasBiases) return {hn::Mul(scales.load(row, group), splat(0.5F)), zeros()};
    Groups result = {scales.load(row, group), biases.load(row, group)};
    if constexpr (kOffset != 0) result.biases = hn::MulAdd(result.scales, splat(-kOffset), result.biases);
    return result;
  }

  // Adds four products to each lane.
  static HWY_INLINE Ints add_products(Bytes factors, Bytes rounded, Ints sums) {
    const hn::RebindToSigned<ByteTag> signed_bytes;
    const hn::Repartition<int16_t, IntTag> shorts;
    const auto a = hn::BitCast(signed_bytes, rounded);
    const auto b = hn::BitCast(signed_bytes, factors);
    if constexpr (kNarrow) {
      return hn::BitCast(kInts, hn::Add(hn::BitCast(shorts, sums), hn::SatWidenMulPairwiseAdd(shorts, factors, a)));
    } else if constexpr (kSumsPairs) {
      // With the signs moved over to a, a pair is at most 2 * 128 * 127.
      const auto pairs =
          hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(kBytes, hn::Abs(b)), hn::IfNegativeThenNegOrUndefIfZero(b, a));
      return hn::Add(sums, hn::WidenMulPairwiseAdd(kInts, pairs, hn::Set(shorts, 1)));
    } else if constexpr (kMixesSigns) {
      return hn::SumOfMulQuadAccumulate(kInts, factors, a, sums);
    } else {
      return hn::SumOfMulQuadAccumulate(kInts, b, a, sums);
    }
  }

  // What add_products() has gathered, in 32 bits.
  static HWY_INLINE Ints widened(Ints sums) {
    const hn::Repartition<int16_t, IntTag> shorts;
    return kNarrow ? hn::WidenMulPairwiseAdd(kInts, hn::BitCast(shorts, sums), hn::Set(shorts, 1)) : sums;
  }
};

// Up to a vector of a row's codes. Rows are whole numbers of words, and zeros follow their end.
HWY_INLINE Bytes load_codes(const std::byte* source, int64_t bytes_left) {
  if (HWY_LIKELY(bytes_left >= kVectorBytes)) return hn::LoadU(kBytes, reinterpret_cast<const uint8_t*>(source));
  return hn::BitCast(kBytes, hn::LoadN(kInts, reinterpret_cast<const int32_t*>(source), bytes_left / 4));
}

constexpr int64_t kPieceBytes = kRunCols / 2;

// Where a rounded row of `a` goes, in pieces of 16 values. To match 4-bit codes as they are stored, `even_pieces` of
// even columns alternate with as many of odd ones; if it is zero, the columns stay in order.
struct RoundedRow {
  std::byte* pieces;
  int64_t piece_step;   // in bytes, from an even piece to the next
  int64_t pair_step;    // and to the one after that
  int64_t even_pieces;  // a power of two
  float* scales;        // of each run
  float* sums;          // of each of b's groups: its rounded values, or without biases the excess of its dot products
  int64_t float_step;
};

constexpr int64_t kRunVectors = kRunCols / kLanes;

// The largest magnitude of each of up to a vector of runs.
HWY_INLINE Floats peaks_of(const std::byte* source, DType dtype, int64_t runs) {
  // Keeps the inverse finite.
  constexpr float kLeastPeak = 0x1p-100F;
  // As an integer NaN is the largest of all, so it reaches the scale.
  const auto larger = [](Floats a, Floats b) HWY_ATTR {
    return hn::BitCast(kFloats, hn::Max(hn::BitCast(kInts, a), hn::BitCast(kInts, b)));
  };
  const size_t vector_bytes = kLanes * size_of(dtype);
  Square peaks;
  for (int64_t run = 0; run < kLanes; ++run) {
    Floats peak = splat(kLeastPeak);
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kRunVectors; ++i) {
      if (run < runs) peak = larger(peak, hn::Abs(load_vector(source + (run * kRunVectors + i) * vector_bytes, dtype)));
    }
    peaks[run] = peak;
  }
  return reduce_each(peaks, larger);
}

// Rounds one run into its pieces. The lanes of the result add up to the sum of its rounded values.
HWY_INLINE Floats round_run(const std::byte* source, DType dtype, float inverse_scale, int64_t run,
                            const RoundedRow& target) {
  const hn::Rebind<int8_t, IntTag> narrow;
  const hn::Full128<int8_t> piece;
  HWY_ALIGN std::array<int8_t, kRunCols> rounded;
  Ints sum = hn::Zero(kInts);
  HWY_UNROLL(8)
  for (int64_t i = 0; i < kRunVectors; ++i) {
    const Ints whole =
        hn::NearestInt(hn::Mul(load_vector(source + i * kLanes * size_of(dtype), dtype), splat(inverse_scale)));
    hn::StoreU(hn::DemoteTo(narrow, whole), narrow, rounded.data() + i * kLanes);
    sum = hn::Add(sum, whole);
  }
  const auto piece_at = [&](int64_t index) {
    return reinterpret_cast<int8_t*>(target.pieces + (index >> 1) * target.pair_step + (index & 1) * target.piece_step);
  };
  const auto lower = hn::Load(piece, rounded.data());
  const auto upper = hn::Load(piece, rounded.data() + kPieceBytes);
  if (target.even_pieces == 0) {
    hn::Store(lower, piece, piece_at(2 * run));
    hn::Store(upper, piece, piece_at(2 * run + 1));
  } else {
    const int64_t even = 2 * run - (run & (target.even_pieces - 1));
    hn::Store(hn::ConcatEven(piece, upper, lower), piece, piece_at(even));
    hn::Store(hn::ConcatOdd(piece, upper, lower), piece, piece_at(even + target.even_pieces));
  }
  return hn::ConvertTo(kFloats, sum);
}

// A vector of runs goes together, so that they share the reductions and the division.
inline HWY_NOINLINE void round_row(const Tensor a, int64_t row, const WeightFormat format, const RoundedRow target) {
  const int64_t run_bytes = kRunCols * static_cast<int64_t>(size_of(a.dtype));
  const int64_t group_runs = format.group / kRunCols;
  static_assert(kLanes >= 4, "a group has up to four runs, which must lie in one vector");
  float* group_sum = target.sums;
  for (int64_t first = 0; first < a.cols / kRunCols; first += kLanes) {
    const int64_t runs = std::min(kLanes, a.cols / kRunCols - first);
    const std::byte* source = a.address(row, first * kRunCols);
    HWY_ALIGN std::array<float, kLanes> inverses;
    HWY_ALIGN std::array<float, kLanes> scales;
    HWY_ALIGN std::array<float, kLanes> run_sums;
    const Floats peaks = peaks_of(source, a.dtype, runs);
    const Floats scale = hn::Mul(peaks, splat(1.0F / 127));
    hn::Store(hn::Div(splat(127), peaks), kFloats, inverses.data());
    hn::Store(scale, kFloats, scales.data());
    Square sums;
    for (int64_t i = 0; i < kLanes; ++i) {
      sums[i] = i < runs ? round_run(source + i * run_bytes, a.dtype, inverses[i], first + i, target) : zeros();
    }
    const Floats weights = format.has_biases() ? scale : splat(Arithmetic<Codes::E2m1>::kOffset);
    hn::Store(hn::Mul(weights, sums_of(sums)), kFloats, run_sums.data());
    for (int64_t i = 0; i < runs; ++i) target.scales[(first + i) * target.float_step] = scales[i];
    for (int64_t i = 0; i < runs; i += group_runs, group_sum += target.float_step) {
      *group_sum = std::accumulate(&run_sums[i], &run_sums[i] + group_runs, 0.0F);
    }
  }
}

}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
