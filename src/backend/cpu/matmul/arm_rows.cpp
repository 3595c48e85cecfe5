#include "backend/cpu/matmul/arm_products.h"

#ifdef __aarch64__

#include "backend/cpu/matmul/integers-inl.h"

// A 128-bit vector holds only one run of 4-bit codes, so scaling each vector's sums, as integer_rows.cpp does, would
// cost as much as the products. Here four runs are summed into the lanes of one vector, and scaled together.
HWY_PUSH_ATTRIBUTES("+dotprod")
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

constexpr int kOutputs = 2;
constexpr int64_t kPrefetchBytes = 2048;
// Scales and biases are widened this many groups at a time, which keeps their types out of the inner loop.
constexpr int64_t kBatchGroups = 64;

// A vector may be loaded from the last group on.
using Batch = std::array<float, kBatchGroups + kLanes>;

// Some groups of a row of scales or biases, with zeros from the row's end to the end of the last vector.
HWY_INLINE void widen(const Tensor& plane, const GroupValues& all, int64_t row, Range groups, Batch& target) {
  const std::byte* source = plane.address(row, groups.first);
  const int64_t whole = groups.size() - groups.size() % kLanes;
  int64_t i = 0;
  const auto put = [&](Floats values) { hn::StoreU(values, kFloats, target.data() + i); };
  for (; plane.dtype == DType::BF16 && i < whole; i += kLanes) put(load_vector(source + 2 * i, DType::BF16));
  for (; plane.dtype == DType::F16 && i < whole; i += kLanes) put(load_vector(source + 2 * i, DType::F16));
  for (; plane.dtype == DType::U8 && i < whole; i += kLanes) {
    const auto codes = hn::LoadU(hn::Rebind<uint8_t, FloatTag>(), reinterpret_cast<const uint8_t*>(source) + i);
    put(e8m0_values(hn::PromoteTo(kInts, codes)));
  }
  for (; i < groups.size(); i += kLanes) put(all.load(row, groups.first + i));
}

// One batch of groups in kOutputs rows of b.
struct Weights {
  Range groups;
  Range runs;
  int run_shift;  // from a run to its group
  std::array<const uint8_t*, kOutputs> codes;
  std::array<Batch, kOutputs> scales;
  std::array<Batch, kOutputs> biases;
};

// Adds the dot products of four runs from `first` on. If fewer are left, the last one's codes stand in for the
// others, whose values of a are zeros.
template <Codes kCodes, int kRows, bool kWhole>
HWY_INLINE void add_runs(const int8_t* const (&values)[kRows], const float* const (&a_scales)[kRows], const Weights& b,
                         int64_t first, Floats (&sums)[kRows][kOutputs]) {
  using Math = Arithmetic<kCodes>;
  constexpr int64_t kRunBytes = kRunCols / Math::kPlanes;
  const auto lane_groups = hn::IndicesFromVec(kFloats, hn::ShiftRightSame(hn::Iota(kInts, 0), b.run_shift));
  HWY_UNROLL(2)
  for (int i = 0; i < kOutputs; ++i) {
    HWY_UNROLL(2)
    for (int64_t line = 0; line < 4 * kRunBytes; line += Carver::kCacheLineBytes) {
      prefetch(reinterpret_cast<const std::byte*>(b.codes[i]) + first * kRunBytes + line + kPrefetchBytes);
    }
    int32x4_t dots[kRows][4];
    HWY_UNROLL(4)
    for (int run = 0; run < 4; ++run) {
      const uint8_t* codes = b.codes[i] + (kWhole ? first + run : std::min(first + run, b.runs.end - 1)) * kRunBytes;
      HWY_UNROLL(2)
      for (int half = 0; half < 2; ++half) {
        const Bytes stored = hn::LoadU(kBytes, codes + (Math::kPlanes == 1 ? half * kVectorBytes : 0));
        const int8x16_t factors = vreinterpretq_s8_u8(Math::factors(stored, half).raw);
        HWY_UNROLL(2)
        for (int row = 0; row < kRows; ++row) {
          const int8x16_t a = vld1q_s8(values[row] + first * kRunCols + (2 * run + half) * kVectorBytes);
          dots[row][run] = vdotq_s32(half == 0 ? vdupq_n_s32(0) : dots[row][run], factors, a);
        }
      }
    }
    const float* groups = b.scales[i].data() + ((first - b.runs.first) >> b.run_shift);
    const Floats scales = hn::TableLookupLanes(hn::LoadU(kFloats, groups), lane_groups);
    HWY_UNROLL(2)
    for (int row = 0; row < kRows; ++row) {
      const Ints of_runs(vpaddq_s32(vpaddq_s32(dots[row][0], dots[row][1]), vpaddq_s32(dots[row][2], dots[row][3])));
      const Floats scaled = hn::Mul(hn::ConvertTo(kFloats, of_runs), hn::LoadU(kFloats, a_scales[row] + first));
      sums[row][i] = hn::MulAdd(scaled, scales, sums[row][i]);
    }
  }
}

// Adds a batch's products with kRows rows of a to those rows' `totals`.
template <Codes kCodes, int kRows>
HWY_NOINLINE void add_batch(const Tensor& values, const Tensor& groups, int64_t first_row, const Weights& b,
                            Floats (*totals)[kOutputs]) {
  using Math = Arithmetic<kCodes>;
  const int8_t* rows[kRows];
  const float* a_scales[kRows];
  Floats sums[kRows][kOutputs];
  HWY_UNROLL(2)
  for (int row = 0; row < kRows; ++row) {
    rows[row] = values.as<int8_t>() + (first_row + row) * values.stride;
    a_scales[row] = groups.as<float>() + (first_row + row) * groups.stride;
    HWY_UNROLL(2)
    for (int i = 0; i < kOutputs; ++i) sums[row][i] = totals[first_row + row][i];
  }
  for (int64_t group = 0; Math::kHasBiases && group < b.groups.size(); group += kLanes) {
    HWY_UNROLL(2)
    for (int i = 0; i < kOutputs; ++i) {
      Floats biases = hn::LoadU(kFloats, b.biases[i].data() + group);
      if constexpr (Math::kOffset != 0) {
        biases = hn::MulAdd(hn::LoadU(kFloats, b.scales[i].data() + group), splat(-Math::kOffset), biases);
      }
      HWY_UNROLL(2)
      for (int row = 0; row < kRows; ++row) {
        const Floats a_sums = hn::LoadU(kFloats, a_scales[row] + groups.cols / 2 + b.groups.first + group);
        sums[row][i] = hn::MulAdd(biases, a_sums, sums[row][i]);
      }
    }
  }
  int64_t run = b.runs.first;
  for (; run + 4 <= b.runs.end; run += 4) add_runs<kCodes, kRows, true>(rows, a_scales, b, run, sums);
  if (run < b.runs.end) add_runs<kCodes, kRows, false>(rows, a_scales, b, run, sums);
  HWY_UNROLL(4)
  for (int i = 0; i < kRows * kOutputs; ++i)
    totals[first_row + i / kOutputs][i % kOutputs] = sums[i / kOutputs][i % kOutputs];
}

template <Codes kCodes>
void dot_all_rows(const Tensor& values, const Tensor& groups, const WeightMatrix& b, const Tensor& sums) {
  const GroupValues scales(b.scales, b.format.mode);
  const GroupValues biases(b.biases, b.format.mode);
  // The factors of E2M1 are twice its values.
  constexpr float kUnit = kCodes == Codes::E2m1 ? 0.5F : 1;
  Weights batch{.run_shift = std::countr_zero(static_cast<unsigned>(b.format.group / kRunCols))};
  // A few long runs of memory come in faster than neighbouring rows read side by side.
  const int64_t gap = ceil_div<int64_t>(b.rows(), kOutputs);
  for (int64_t first = 0; first < gap; ++first) {
    const std::array<int64_t, kOutputs> outputs = {first, std::min(first + gap, b.rows() - 1)};
    Floats totals[kFewIntegerRows][kOutputs];
    for (int64_t row = 0; row < values.rows; ++row) totals[row][0] = totals[row][1] = zeros();
    for (int64_t group = 0; group < b.scales.cols; group += kBatchGroups) {
      batch.groups = {group, std::min(b.scales.cols, group + kBatchGroups)};
      batch.runs = {group << batch.run_shift, batch.groups.end << batch.run_shift};
      for (int i = 0; i < kOutputs; ++i) {
        batch.codes[i] = b.codes.as<uint8_t>() + outputs[i] * b.codes.stride;
        widen(b.scales, scales, outputs[i], batch.groups, batch.scales[i]);
        if constexpr (Arithmetic<kCodes>::kHasBiases)
          widen(b.biases, biases, outputs[i], batch.groups, batch.biases[i]);
      }
      int64_t row = 0;
      for (; row + 2 <= values.rows; row += 2) add_batch<kCodes, 2>(values, groups, row, batch, totals);
      if (row < values.rows) add_batch<kCodes, 1>(values, groups, row, batch, totals);
    }
    for (int64_t row = 0; row < values.rows; ++row) {
      for (int i = 0; i < kOutputs; ++i)
        sums.as<float>()[row * sums.stride + outputs[i]] = kUnit * sum_of(totals[row][i]);
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_POP_ATTRIBUTES

void ferrule::cpu::arm::dot_codes(const Tensor& values, const Tensor& groups, const WeightMatrix& b,
                                  const Tensor& sums) {
  using HWY_NAMESPACE::Codes;
  using HWY_NAMESPACE::dot_all_rows;
  if (!b.format.has_biases()) return dot_all_rows<Codes::E2m1>(values, groups, b, sums);
  if (b.format.bits == 4) return dot_all_rows<Codes::Affine4>(values, groups, b, sums);
  dot_all_rows<Codes::Affine8>(values, groups, b, sums);
}

#endif
