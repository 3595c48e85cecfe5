#include "backend/cpu/matmul/few_rows.h"

#include "backend/cpu/matmul/dequantize.h"
#include "backend/cpu/matmul/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/matmul/few_rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/matmul/words-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

constexpr int kOutputs = 4;
constexpr int kMostRows = kHas32Registers ? 4 : 2;

constexpr int64_t kPrefetchBytes = 2048;

// The dot products of kRows rows of a, which are whole vectors of words, with kOutputs rows of b that lie `gap` apart.
// Rows past the end of either repeat the last.
template <DType kType, bool kPairs, int kRows>
HWY_NOINLINE void dot_rows(const Tensor& a, const Tensor& b, int64_t first, int64_t gap, const Tensor& sums) {
  constexpr DType kLoaded = kPairs ? DType::F32 : kType;
  constexpr int64_t kStepBytes = kLanes * size_of(kLoaded);
  const auto row_bytes = static_cast<int64_t>(b.cols * size_of(kType));
  std::array<const float*, kRows> lefts{};
  std::array<const std::byte*, kOutputs> rights{};
  Floats dots[kRows][kOutputs];
  HWY_UNROLL(4)
  for (int i = 0; i < kOutputs; ++i) {
    rights[i] = b.address(std::min(first + i * gap, b.rows - 1));
    HWY_UNROLL(4)
    for (int row = 0; row < kRows; ++row) dots[row][i] = zeros();
  }
  HWY_UNROLL(4)
  for (int row = 0; row < kRows; ++row) lefts[row] = a.as<float>(std::min<int64_t>(row, a.rows - 1));
  const auto add_step = [&](int64_t step, const Floats* weights) HWY_ATTR {
    HWY_UNROLL(4)
    for (int row = 0; row < kRows; ++row) {
      const Floats x = hn::Load(kFloats, lefts[row] + step * kLanes);
      HWY_UNROLL(4)
      for (int i = 0; i < kOutputs; ++i) dots[row][i] = multiply_add<kPairs>(x, weights[i], dots[row][i]);
    }
  };
  const int64_t steps = row_bytes / kStepBytes;
  Floats weights[kOutputs];
  if (const int64_t rest = row_bytes % kStepBytes; rest != 0) {
    for (int i = 0; i < kOutputs; ++i) weights[i] = load_part(rights[i] + steps * kStepBytes, kLoaded, rest);
    add_step(steps, weights);
  }
  for (int64_t step = 0; step < steps; ++step) {
    HWY_UNROLL(4)
    for (int i = 0; i < kOutputs; ++i) {
      prefetch(rights[i] + step * kStepBytes + kPrefetchBytes);
      weights[i] = load_vector(rights[i] + step * kStepBytes, kLoaded);
    }
    add_step(step, weights);
  }
  HWY_UNROLL(4)
  for (int row = 0; row < kRows; ++row) {
    if (row >= a.rows) break;
    HWY_UNROLL(4)
    for (int i = 0; i < kOutputs; ++i) sums.as<float>(row)[first + i * gap] = sum_of(dots[row][i]);
  }
}

template <DType kType, bool kPairs>
void dot_all_rows(const Tensor& a, const Tensor& b, const Tensor& sums) {
  // A few long runs of memory come in faster than neighbouring rows read side by side.
  const int64_t gap = ceil_div<int64_t>(b.rows, kOutputs);
  for (int64_t first = 0; first < gap; ++first) {
    for (int64_t row = 0; row < a.rows; row += kMostRows) {
      const int64_t rows = std::min<int64_t>(kMostRows, a.rows - row);
      const auto dot = rows == 1   ? dot_rows<kType, kPairs, 1>
                       : rows == 2 ? dot_rows<kType, kPairs, 2>
                                   : dot_rows<kType, kPairs, kMostRows>;
      dot(a.row_range(row, rows), b, first, gap, sums.row_range(row, rows));
    }
  }
}

void dot_words(const Tensor& a, const Tensor& b, const Tensor& sums) {
  if (b.dtype == DType::BF16) return dot_all_rows<DType::BF16, kHasPairs>(a, b, sums);
  if (b.dtype == DType::F16) return dot_all_rows<DType::F16, false>(a, b, sums);
  dot_all_rows<DType::F32, false>(a, b, sums);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(dot_words);

constexpr int64_t kBlockCols = 1024;

// Of a quantized b, so many rows are decoded at a time.
constexpr int64_t kDecodedRows = 8;

int64_t rows_of(const kernel::Matmul& call) { return std::min(call.a.rows, kFewRows); }

struct Words {
  Words(Carver& carver, const kernel::Matmul& call) : a(carver.take(DType::F32, rows_of(call), padded(call.a.cols))) {}

  Tensor a;
};

struct Buffers {
  Buffers(Carver& carver, const kernel::Matmul& call)
      : sums(carver.take(DType::F32, rows_of(call), kBlockCols)),
        decoded(carver.take(DType::F32, call.quantized_b ? kDecodedRows : 0, call.a.cols)) {}

  Tensor sums;
  Tensor decoded;
};

void dot_quantized(const Tensor& a, bool pairs, const WeightMatrix& b, const Buffers& buffers) {
  Tensor decoded = buffers.decoded;
  if (pairs) decoded.dtype = DType::BF16;
  for (int64_t first = 0; first < b.rows(); first += kDecodedRows) {
    decoded.rows = std::min(kDecodedRows, b.rows() - first);
    dequantize(b.row_range(first, decoded.rows), 0, decoded);
    HWY_DYNAMIC_DISPATCH(dot_words)(a, decoded, buffers.sums.col_range(first, decoded.rows));
  }
}

}  // namespace

size_t few_rows_scratch_bytes(const kernel::Matmul& call, int threads) {
  return bytes_of<Words>(call) + threads * bytes_of<Buffers>(call);
}

void multiply_few_rows(const kernel::Matmul& call, const Team& team) {
  // Rounding decoded weights to pairs costs more than it saves on the products of a row or two.
  const bool pairs = multiplies_pairs(call.a.dtype) && (!call.quantized_b || call.a.rows > 2);
  const Tensor a = team.buffers<Words>(0, call).a;
  copy_words(call.a, pairs, a);
  const Team workers = team.after(bytes_of<Words>(call));

  constexpr int64_t kLeastTaskElements = int64_t{1} << 14;
  constexpr int64_t kLongTaskElements = int64_t{1} << 19;
  const int64_t elements = call.c.cols * call.a.cols;
  const int64_t most = balanced_tasks(elements, kLongTaskElements, team.threads);
  const int64_t tasks = std::clamp<int64_t>(elements / kLeastTaskElements, 1, most);
  workers.for_each(tasks, [&](int64_t task, int thread) {
    const auto buffers = workers.buffers<Buffers>(thread, call);
    const Range cols = share(call.c.cols, tasks, task, kVectorStep);
    for (int64_t first = cols.first; first < cols.end; first += kBlockCols) {
      const int64_t count = std::min(kBlockCols, cols.end - first);
      if (call.quantized_b) {
        dot_quantized(a, pairs, call.quantized_b.row_range(first, count), buffers);
      } else {
        HWY_DYNAMIC_DISPATCH(dot_words)(a, call.b.row_range(first, count), buffers.sums);
      }
      finish(buffers.sums, call.c.col_range(first, count), finish_of(call, first, count));
    }
  });
}

}  // namespace ferrule::cpu
#endif
