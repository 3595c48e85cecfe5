#include "backend/cpu/matmul/dequantize.h"

#include <algorithm>

#include "backend/cpu/matmul/lookahead.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/matmul/dequantize.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/matmul/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// A run of codes starts on a byte at any width, lies in one group, and fits a 16-byte shuffle.
constexpr int64_t kRun = 16;
constexpr int64_t kRunVectors = kRun / kLanes;

constexpr int64_t kPrefetchBytes = 2048;

// Moves each code of a run to a lane of its own.
class Spreader {
 public:
  HWY_INLINE explicit Spreader(int bits) : mask_(splat_int((1 << bits) - 1)) {
    for (int64_t i = 0; i < kRunVectors; ++i) {
      const Ints first_bits = hn::Mul(hn::Iota(kInts, i * kLanes), splat_int(bits));
      const Ints first_bytes = hn::ShiftRight<3>(first_bits);
      const Ints next_bytes = hn::Min(hn::Add(first_bytes, splat_int(1)), splat_int(kRun - 1));
      sources_[i] = hn::Or(first_bytes, hn::ShiftLeft<8>(next_bytes));
      shifts_[i] = hn::And(first_bits, splat_int(7));
    }
  }

  HWY_INLINE Ints codes(Bytes run, int64_t vector) const {
    return hn::And(hn::Shr(hn::TableLookupBytes(run, sources_[vector]), shifts_[vector]), mask_);
  }

 private:
  Ints sources_[kRunVectors];
  Ints shifts_[kRunVectors];
  Ints mask_;
};

enum class Elements : uint8_t { Integers, E4m3, Table };
using Table = std::array<float, 16>;

constexpr Table table_of(Quantization mode) {
  Table table{};
  for (uint32_t code = 0; code < table.size(); ++code) table[code] = element_value(mode, code);
  return table;
}

template <Elements kElements>
HWY_INLINE Floats values_of(Ints codes, const Table& table) {
  if constexpr (kElements == Elements::Integers) return hn::ConvertTo(kFloats, codes);
  if constexpr (kElements == Elements::E4m3) return e4m3_values(codes);
#if HWY_MAX_BYTES == 64
  return hn::TableLookupLanes(hn::LoadU(kFloats, table.data()), hn::IndicesFromVec(kFloats, codes));
#elif HWY_MAX_BYTES == 32
  return hn::TwoTablesLookupLanes(kFloats, hn::LoadU(kFloats, table.data()), hn::LoadU(kFloats, table.data() + kLanes),
                                  hn::IndicesFromVec(kFloats, codes));
#else
  return hn::GatherIndex(kFloats, table.data(), codes);
#endif
}

template <Elements kElements, DType kType>
HWY_NOINLINE void decode_tile(const WeightMatrix matrix, int64_t first_col, const Tensor target) {
  constexpr Table kNf4 = table_of(Quantization::Nf4);
  constexpr Table kE2m1 = table_of(Quantization::Fp4);
  const Table table = matrix.format.mode == Quantization::Nf4 ? kNf4 : kE2m1;
  const Spreader spreader(matrix.format.bits);
  const GroupValues scales(matrix.scales, matrix.format.mode);
  const GroupValues biases(matrix.biases, matrix.format.mode);
  const int group_shift = std::countr_zero(static_cast<unsigned>(matrix.format.group));
  const int64_t run_bytes = kRun * matrix.format.bits / 8;
  const int64_t end_col = first_col + target.cols;
  const std::byte* codes_end = matrix.codes.address(matrix.rows() - 1, matrix.codes.cols);

  const auto decode_run = [&](const std::byte* codes, float scale, float bias, std::byte* out) HWY_ATTR {
    const Bytes run = hn::LoadDup128(kBytes, reinterpret_cast<const uint8_t*>(codes));
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kRunVectors; ++i) {
      const Floats elements = values_of<kElements>(spreader.codes(run, i), table);
      store_vector(hn::MulAdd(elements, splat(scale), splat(bias)), out + i * kLanes * size_of(kType), kType);
    }
  };
  HWY_ALIGN std::array<float, kLanes> group_scales{};
  HWY_ALIGN std::array<float, kLanes> group_biases{};
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    const std::byte* codes = matrix.codes.address(row, first_col / kRun * run_bytes);
    std::byte* out = target.address(row);
    // From here on a run is cut short, or loading it would read past the matrix.
    const int64_t safe_runs = codes_end - codes < kRun ? 0 : (codes_end - codes - kRun) / run_bytes + 1;
    const int64_t careful_col = first_col + std::min(target.cols / kRun, safe_runs) * kRun;
    for (int64_t col = first_col; col < end_col;) {
      const int64_t first_group = col >> group_shift;
      hn::Store(scales.load(row, first_group), kFloats, group_scales.data());
      if (matrix.biases) hn::Store(biases.load(row, first_group), kFloats, group_biases.data());
      const int64_t pause = std::min(end_col, (first_group + kLanes) << group_shift);
      for (; col < std::min(pause, careful_col); col += kRun, codes += run_bytes, out += kRun * size_of(kType)) {
        const int64_t group = (col >> group_shift) - first_group;
        prefetch(codes + kPrefetchBytes);
        decode_run(codes, group_scales[group], group_biases[group], out);
      }
      for (; col < pause; col += kRun, codes += run_bytes, out += kRun * size_of(kType)) {
        const int64_t group = (col >> group_shift) - first_group;
        std::array<std::byte, kRun> last_codes{};
        std::array<std::byte, kRun * size_of(kType)> last_values{};
        std::memcpy(last_codes.data(), codes, std::min<int64_t>(kRun, codes_end - codes));
        decode_run(last_codes.data(), group_scales[group], group_biases[group], last_values.data());
        std::memcpy(out, last_values.data(), std::min(kRun, end_col - col) * size_of(kType));
      }
    }
  }
}

template <Elements kElements>
void decode_to_any_type(const WeightMatrix& matrix, int64_t first_col, const Tensor& target) {
  if (target.dtype == DType::BF16) return decode_tile<kElements, DType::BF16>(matrix, first_col, target);
  if (target.dtype == DType::F16) return decode_tile<kElements, DType::F16>(matrix, first_col, target);
  decode_tile<kElements, DType::F32>(matrix, first_col, target);
}

void decode_any_tile(const WeightMatrix& matrix, int64_t first_col, const Tensor& target) {
  if (matrix.format.has_biases()) return decode_to_any_type<Elements::Integers>(matrix, first_col, target);
  if (matrix.format.bits == 8) return decode_to_any_type<Elements::E4m3>(matrix, first_col, target);
  decode_to_any_type<Elements::Table>(matrix, first_col, target);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(decode_any_tile);

}  // namespace

void dequantize(const WeightMatrix& matrix, int64_t first_col, const Tensor& target) {
  HWY_DYNAMIC_DISPATCH(decode_any_tile)(matrix, first_col, target);
}

}  // namespace ferrule::cpu
#endif
