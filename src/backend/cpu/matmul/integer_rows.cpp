#include "backend/cpu/matmul/arm_products.h"
#include "backend/cpu/matmul/integer_products.h"
#include "backend/cpu/matmul/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/matmul/integer_rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/matmul/integers-inl.h"

// Lanes run along the depth, so codes are multiplied as they come from memory.
HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

constexpr int kOutputs = kHas32Registers ? 4 : 2;
constexpr int64_t kPrefetchBytes = 2048;

// `groups` has a row's scales in its left half, and its sums in the right. Zeros pad all three.
void round_rows(const Tensor& a, const WeightFormat& format, const Tensor& values, const Tensor& groups) {
  std::memset(values.data, 0, values.bytes());
  std::memset(groups.data, 0, groups.bytes());
  for (int64_t row = 0; row < a.rows; ++row) {
    round_row(a, row, format,
              {.pieces = values.address(row),
               .piece_step = kPieceBytes,
               .pair_step = 2 * kPieceBytes,
               .even_pieces = format.bits == 4 ? kVectorBytes / kPieceBytes : 0,
               .scales = groups.as<float>(row),
               .sums = groups.as<float>(row) + groups.cols / 2,
               .float_step = 1});
  }
}

struct Operands {
  Tensor values;
  Tensor groups;
  WeightMatrix b;
  GroupValues scales;
  GroupValues biases;
  Tensor sums;
};

// Each lane's part of the dot product of a vector of codes with the rounded values of their columns.
template <Codes kCodes>
HWY_INLINE Ints dot_vector(Bytes stored, const uint8_t* values) {
  using Math = Arithmetic<kCodes>;
  Ints dots = hn::Zero(kInts);
  HWY_UNROLL(2)
  for (int plane = 0; plane < Math::kPlanes; ++plane) {
    dots = Math::add_products(Math::factors(stored, plane), hn::Load(kBytes, values + plane * kVectorBytes), dots);
  }
  return Math::widened(dots);
}

// The dot products of kRows rows of a with kOutputs rows of b that lie `gap` apart. Rows past b's end repeat its last.
template <Codes kCodes, int kRows>
HWY_NOINLINE void dot_rows(const Operands& in, int64_t first_row, int64_t first, int64_t gap) {
  using Math = Arithmetic<kCodes>;
  constexpr int kLaneCols = 4 * Math::kPlanes;
  const int group_shift = std::countr_zero(static_cast<unsigned>(in.b.format.group));
  const int64_t row_bytes = in.b.codes.cols;
  const int64_t batch_bytes = kLanes * in.b.format.group / Math::kPlanes;
  std::array<int64_t, kOutputs> outputs{};
  std::array<const std::byte*, kOutputs> codes{};
  Floats sums[kRows][kOutputs];
  HWY_UNROLL(4)
  for (int i = 0; i < kOutputs; ++i) {
    outputs[i] = std::min(first + i * gap, in.b.rows() - 1);
    codes[i] = in.b.codes.as<std::byte>() + outputs[i] * in.b.codes.stride;
    HWY_UNROLL(2)
    for (int row = 0; row < kRows; ++row) sums[row][i] = zeros();
  }
  const auto* values = in.values.as<uint8_t>(first_row);
  const int64_t values_step = in.values.stride;

  const float* a_scales = in.groups.as<float>(first_row);
  const float* a_sums = a_scales + in.groups.cols / 2;
  const int64_t groups_step = in.groups.stride;
  const Ints lane_cols = hn::Mul(hn::Iota(kInts, 0), splat_int(kLaneCols));
  const auto lane_runs = hn::IndicesFromVec(kFloats, hn::ShiftRight<hwy::CeilLog2(kRunCols)>(lane_cols));

  // A batch is as many groups as a vector holds scales.
  for (int64_t offset = 0, group = 0; offset < row_bytes; group += kLanes) {
    Floats scales[kOutputs];
    HWY_UNROLL(4)
    for (int i = 0; i < kOutputs; ++i) {
      in.scales.prefetch_after(outputs[i], group);
      if constexpr (Math::kHasBiases) in.biases.prefetch_after(outputs[i], group);
      const auto of_b = Math::groups(in.scales, in.biases, outputs[i], group);
      scales[i] = of_b.scales;
      HWY_UNROLL(2)
      for (int row = 0; row < kRows; ++row) {
        if constexpr (Math::kHasBiases) {
          sums[row][i] = hn::MulAdd(of_b.biases, hn::Load(kFloats, a_sums + row * groups_step + group), sums[row][i]);
        }
      }
    }
    Ints cols = lane_cols;
    for (const int64_t end = std::min(row_bytes, offset + batch_bytes); offset < end; offset += kVectorBytes) {
      const auto lane_groups = hn::IndicesFromVec(kFloats, hn::ShiftRightSame(cols, group_shift));
      cols = hn::Add(cols, splat_int(kLanes * kLaneCols));
      const uint8_t* a = values + offset * Math::kPlanes;
      Ints excess[kRows];
      Floats lane_scales[kRows];
      HWY_UNROLL(2)
      for (int row = 0; row < kRows; ++row) {
        excess[row] = dot_vector<kCodes>(hn::Zero(kBytes), a + row * values_step);
        const float* runs = a_scales + row * groups_step + static_cast<uint64_t>(offset * Math::kPlanes) / kRunCols;
        lane_scales[row] = hn::TableLookupLanes(hn::LoadU(kFloats, runs), lane_runs);
      }
      HWY_UNROLL(4)
      for (int i = 0; i < kOutputs; ++i) {
        prefetch(codes[i] + offset + kPrefetchBytes);
        const Bytes stored = load_codes(codes[i] + offset, row_bytes - offset);
        HWY_UNROLL(2)
        for (int row = 0; row < kRows; ++row) {
          Ints dots = dot_vector<kCodes>(stored, a + row * values_step);
          if constexpr (Math::kHasExcess) dots = hn::Sub(dots, excess[row]);
          sums[row][i] = hn::MulAdd(hn::Mul(hn::ConvertTo(kFloats, dots), lane_scales[row]),
                                    hn::TableLookupLanes(scales[i], lane_groups), sums[row][i]);
        }
      }
    }
  }
  HWY_UNROLL(2)
  for (int row = 0; row < kRows; ++row) {
    float* target = in.sums.as<float>() + (first_row + row) * in.sums.stride;
    HWY_UNROLL(4)
    for (int i = 0; i < kOutputs; ++i) target[outputs[i]] = sum_of(sums[row][i]);
  }
}

template <Codes kCodes>
void dot_all_rows(const Operands& in) {
  // A few long runs of memory come in faster than neighbouring rows read side by side.
  const int64_t gap = ceil_div<int64_t>(in.b.rows(), kOutputs);
  for (int64_t first = 0; first < gap; ++first) {
    int64_t row = 0;
    for (; row + 2 <= in.values.rows; row += 2) dot_rows<kCodes, 2>(in, row, first, gap);
    if (row < in.values.rows) dot_rows<kCodes, 1>(in, row, first, gap);
  }
}

void dot_codes(const Tensor& values, const Tensor& groups, const WeightMatrix& b, const Tensor& sums,
               IntegerUnit unit) {
  if constexpr (HWY_ARCH_ARM_A64) {
    if (unit != IntegerUnit::None) return arm::dot_codes(values, groups, b, sums);
  }
  const Operands in = {values, groups, b, {b.scales, b.format.mode}, {b.biases, b.format.mode}, sums};
  if (!b.format.has_biases()) return dot_all_rows<Codes::E2m1>(in);
  if (b.format.bits == 4) return dot_all_rows<Codes::Affine4>(in);
  dot_all_rows<Codes::Affine8>(in);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(round_rows);
HWY_EXPORT(dot_codes);

constexpr int64_t kBlockCols = 2048;

int64_t rows_of(const kernel::Matmul& call) { return std::min(call.a.rows, kFewIntegerRows); }

// Padded for the widest vector of 4-bit codes.
struct RoundedRows {
  RoundedRows(Carver& carver, const kernel::Matmul& call)
      : values(carver.take(DType::U8, rows_of(call), round_up(call.a.cols, 8 * kVectorStep))),
        groups(carver.take(DType::F32, rows_of(call), 2 * padded(call.a.cols / kRunCols))) {}

  Tensor values;
  Tensor groups;
};

struct Sums {
  Sums(Carver& carver, const kernel::Matmul& call) : block(carver.take(DType::F32, rows_of(call), kBlockCols)) {}

  Tensor block;
};

}  // namespace

size_t integer_rows_scratch_bytes(const kernel::Matmul& call, int threads) {
  return bytes_of<RoundedRows>(call) + threads * bytes_of<Sums>(call);
}

void multiply_integer_rows(const kernel::Matmul& call, const Team& team) {
  const WeightMatrix& b = call.quantized_b;
  const auto a = team.buffers<RoundedRows>(0, call);
  HWY_DYNAMIC_DISPATCH(round_rows)(call.a, b.format, a.values, a.groups);
  const Team workers = team.after(bytes_of<RoundedRows>(call));

  constexpr int64_t kLeastTaskBytes = int64_t{1} << 14;
  constexpr int64_t kLongTaskBytes = int64_t{1} << 20;
  const int64_t most = balanced_tasks(b.codes.count(), kLongTaskBytes, team.threads);
  const int64_t tasks = std::clamp<int64_t>(b.codes.count() / kLeastTaskBytes, 1, most);
  workers.for_each(tasks, [&](int64_t task, int thread) {
    const Tensor sums = workers.buffers<Sums>(thread, call).block;
    const Range cols = share(call.c.cols, tasks, task, kVectorStep);
    for (int64_t first = cols.first; first < cols.end; first += kBlockCols) {
      const int64_t count = std::min(kBlockCols, cols.end - first);
      HWY_DYNAMIC_DISPATCH(dot_codes)(a.values, a.groups, b.row_range(first, count), sums, team.integer_unit);
      finish(sums, call.c.col_range(first, count), finish_of(call, first, count));
    }
  });
}

}  // namespace ferrule::cpu
#endif
