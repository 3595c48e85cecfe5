#include "backend/cpu/few_rows.h"

#include "backend/cpu/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/few_rows.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/words-inl.h"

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

struct Words {
  Words(Carver& carver, int64_t rows, int64_t depth) : a(carver.take(DType::F32, rows, padded(depth))) {}

  Tensor a;
};

struct Sums {
  Sums(Carver& carver, int64_t rows) : block(carver.take(DType::F32, rows, kBlockCols)) {}

  Tensor block;
};

}  // namespace

size_t few_rows_scratch_bytes(int64_t rows, int64_t depth, int threads) {
  return bytes_of<Words>(rows, depth) + threads * bytes_of<Sums>(rows);
}

void multiply_few_rows(const kernel::Matmul& call, const Team& team) {
  const int64_t rows = call.a.rows;
  const Tensor a = team.buffers<Words>(0, rows, call.a.cols).a;
  copy_words(call.a, multiplies_pairs(call.a.dtype), a);
  const Team workers = team.after(bytes_of<Words>(rows, call.a.cols));

  // A share for each thread, and more where they stay long, so that a slow thread holds up little.
  constexpr int64_t kLeastTaskElements = int64_t{1} << 14;
  constexpr int64_t kLongTaskElements = int64_t{1} << 19;
  const int64_t rounds = std::clamp<int64_t>(call.b.count() / kLongTaskElements / team.threads, 1, 16);
  const int64_t tasks = std::clamp<int64_t>(call.b.count() / kLeastTaskElements, 1, rounds * team.threads);
  workers.for_each(tasks, [&](int64_t task, int thread) {
    const Tensor sums = workers.buffers<Sums>(thread, rows).block;
    const Range cols = share(call.c.cols, tasks, task, kVectorStep);
    for (int64_t first = cols.first; first < cols.end; first += kBlockCols) {
      const int64_t count = std::min(kBlockCols, cols.end - first);
      HWY_DYNAMIC_POINTER(dot_words)(a, call.b.row_range(first, count), sums);
      finish(sums, call.c.col_range(first, count),
             {call.alpha, call.accumulate, call.bias ? call.bias.col_range(first, count) : Tensor()});
    }
  });
}

}  // namespace ferrule::cpu
#endif
