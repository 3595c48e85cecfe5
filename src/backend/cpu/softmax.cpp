#include "backend/cpu/softmax.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/softmax.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// The columns of a tile that one row sees.
HWY_INLINE Range seen_by(const ScoreTile& tile, int64_t row) {
  const Range keys = visible_keys({tile.first_query + row, tile.first_query + row + 1}, tile.window);
  return {std::max<int64_t>(0, keys.first - tile.first_key), std::min(tile.scores.cols, keys.end - tile.first_key)};
}

// `values` for the columns from `col` on that are seen, and `others` for the rest.
HWY_INLINE Floats where_seen(Range seen, int64_t col, Floats values, Floats others) {
  if (HWY_LIKELY(col >= seen.first && col + kLanes <= seen.end)) return values;
  const auto before = hn::FirstN(kFloats, std::max<int64_t>(0, std::min(kLanes, seen.first - col)));
  const auto until = hn::FirstN(kFloats, std::max<int64_t>(0, std::min(kLanes, seen.end - col)));
  return hn::IfThenElse(hn::AndNot(before, until), values, others);
}

HWY_INLINE void raise_largest(RunningSoftmax& running, float largest, float* sums, int64_t cols) {
  if (running.divisor != 0) {
    const float shrink = std::exp(running.largest - largest);
    running.divisor *= shrink;
    for (int64_t col = 0; col < cols; col += kLanes) {
      hn::Store(hn::Mul(hn::Load(kFloats, sums + col), splat(shrink)), kFloats, sums + col);
    }
  }
  running.largest = largest;
}

// Most rows of a long context see whole vectors only, and get loops with no tests in them.
template <DType kType, bool kSeesAll>
HWY_INLINE void advance_row(const float* scores, int64_t cols, Range seen, Floats scale, RunningSoftmax& running,
                            std::byte* weights, float* sums, int64_t sums_cols) {
  const auto scaled = [&](int64_t col) HWY_ATTR { return hn::Mul(hn::Load(kFloats, scores + col), scale); };
  Floats peaks = splat(running.largest);
  for (int64_t col = 0; col < seen.end; col += kLanes) {
    peaks = hn::Max(peaks, kSeesAll ? scaled(col) : where_seen(seen, col, scaled(col), peaks));
  }
  if (!hn::AllFalse(kFloats, hn::Gt(peaks, splat(running.largest)))) {
    raise_largest(running, hn::ReduceMax(kFloats, peaks), sums, sums_cols);
  }
  const Floats largest = splat(running.largest);
  Floats total = zeros();
  for (int64_t col = 0; col < cols; col += kLanes) {
    Floats weight = exp_or_nan(hn::Sub(scaled(col), largest));
    if constexpr (!kSeesAll) weight = where_seen(seen, col, weight, zeros());
    total = hn::Add(total, weight);
    store_vector(weight, weights + col * size_of(kType), kType);
  }
  running.divisor += sum_of(total);
}

template <DType kType>
void advance_typed(const ScoreTile tile, RunningSoftmax* softmax, const Tensor weights, const Tensor sums) {
  const int64_t cols = tile.scores.cols;
  for (int64_t row = 0; row < tile.scores.rows; ++row) {
    const Range seen = seen_by(tile, row);
    const float* scores = tile.scores.as<float>() + row * tile.scores.stride;
    std::byte* target = weights.data + row * weights.stride * size_of(kType);
    float* earlier = sums.as<float>() + row * sums.stride;
    if (seen.first == 0 && seen.end == cols && cols % kLanes == 0) {
      advance_row<kType, true>(scores, cols, seen, splat(tile.scale), softmax[row], target, earlier, sums.cols);
    } else {
      advance_row<kType, false>(scores, cols, seen, splat(tile.scale), softmax[row], target, earlier, sums.cols);
    }
  }
}

void advance_rows(const ScoreTile& tile, RunningSoftmax* softmax, const Tensor& weights, const Tensor& sums) {
  if (weights.dtype == DType::BF16) return advance_typed<DType::BF16>(tile, softmax, weights, sums);
  advance_typed<DType::F32>(tile, softmax, weights, sums);
}

void backward_rows(const ScoreTile tile, const SoftmaxGradient gradient) {
  const Floats scale = splat(tile.scale);
  for (int64_t row = 0; row < tile.scores.rows; ++row) {
    const Range seen = seen_by(tile, row);
    const float* scores = tile.scores.as<float>(row);
    const float* dweights = gradient.dweights.as<float>(row);
    const Floats mean = splat(dot(Row(gradient.dout, row), Row(gradient.out, row)));
    const Floats log_divisor = splat(gradient.log_sum_exp[row]);
    const Row weights(gradient.weights, row);
    const Row dscores(gradient.dscores, row);
    int64_t col = 0;
    for (; col < seen.end; col += kLanes) {
      const Floats weight = exp_or_nan(hn::Sub(hn::Mul(hn::Load(kFloats, scores + col), scale), log_divisor));
      const Floats dscore = hn::Mul(hn::Mul(weight, scale), hn::Sub(hn::Load(kFloats, dweights + col), mean));
      weights.store(col, where_seen(seen, col, weight, zeros()));
      dscores.store(col, where_seen(seen, col, dscore, zeros()));
    }
    for (; col < weights.size(); col += kLanes) {
      weights.store(col, zeros());
      dscores.store(col, zeros());
    }
  }
}

// The sink is a score whose value is zero.
float sum_sink_gradient(float sink, const Tensor out, const Tensor dout, const float* log_sum_exp) {
  double sum = 0;
  for (int64_t row = 0; row < out.rows; ++row) {
    sum -= std::exp(sink - log_sum_exp[row]) * dot(Row(dout, row), Row(out, row));
  }
  return static_cast<float>(sum);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(advance_rows);
HWY_EXPORT(backward_rows);
HWY_EXPORT(sum_sink_gradient);

void advance_softmax(const ScoreTile& tile, RunningSoftmax* softmax, const Tensor& weights, const Tensor& sums) {
  HWY_DYNAMIC_DISPATCH(advance_rows)(tile, softmax, weights, sums);
}

void softmax_backward(const ScoreTile& tile, const SoftmaxGradient& gradient) {
  HWY_DYNAMIC_DISPATCH(backward_rows)(tile, gradient);
}

float sink_gradient(float sink, const Tensor& out, const Tensor& dout, const float* log_sum_exp) {
  return HWY_DYNAMIC_DISPATCH(sum_sink_gradient)(sink, out, dout, log_sum_exp);
}

}  // namespace ferrule::cpu
#endif
