#include <cmath>
#include <functional>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/logits.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// Lanes past the end are -infinity.
HWY_INLINE Floats load_logits(const Row& logits, int64_t col) {
  const Floats values = logits.load(col);
  if (HWY_LIKELY(col + kLanes <= logits.size())) return values;
  return hn::IfThenElse(hn::FirstN(kFloats, logits.size() - col), values, hn::Neg(hn::Inf(kFloats)));
}

struct Softmax {
  float largest;
  float divisor;  // the sum of exp(logit - largest); NaN if a logit is NaN or +infinity
};

Softmax softmax_of(const Row logits) {
  Floats peaks = hn::Neg(hn::Inf(kFloats));
  for (int64_t i = 0; i < logits.size(); i += kLanes) peaks = hn::Max(peaks, load_logits(logits, i));
  const float largest = hn::ReduceMax(kFloats, peaks);
  // In blocks, lest a lane that holds the largest term round away the many small ones.
  constexpr int64_t kBlock = 64 * kLanes;
  double divisor = 0;
  for (int64_t first = 0; first < logits.size(); first += kBlock) {
    Floats sum = zeros();
    for (int64_t i = first; i < std::min(logits.size(), first + kBlock); i += kLanes) {
      sum = hn::Add(sum, exp_or_nan(hn::Sub(load_logits(logits, i), splat(largest))));
    }
    divisor += sum_of(sum);
  }
  return {largest, static_cast<float>(divisor)};
}

void log_probs_row(const kernel::TokenLogProbs& call, int64_t row) {
  const int32_t target = call.targets.as<int32_t>()[row];
  float& log_prob = call.log_probs.as<float>()[row];
  if (target < 0) {
    log_prob = 0;
    if (call.weights) std::memset(call.logits.address(row), 0, call.logits.row_range(row, 1).bytes());
    return;
  }
  const Row logits(call.logits, row);
  const Row chosen(call.logits, row, target, 1);
  const Softmax softmax = softmax_of(logits);
  log_prob = hn::GetLane(chosen.load(0)) - softmax.largest - std::log(softmax.divisor);
  if (!call.weights) return;
  const float weight = call.weights.as<float>()[row];
  const Floats factor = splat(weight / softmax.divisor);
  for (int64_t i = 0; i < logits.size(); i += kLanes) {
    logits.store(i, hn::Mul(factor, hn::Exp(kFloats, hn::Sub(logits.load(i), splat(softmax.largest)))));
  }
  chosen.store(0, splat(weight * std::expm1(log_prob)));
}

void best_token_row(const kernel::BestTokens& call, int64_t row) {
  const Row logits(call.logits, row);
  const Softmax softmax = softmax_of(logits);
  int64_t best = 0;
  for (int64_t i = 0; i < logits.size(); i += kLanes) {
    const intptr_t lane = hn::FindFirstTrue(kFloats, hn::Eq(load_logits(logits, i), splat(softmax.largest)));
    if (lane < 0) continue;
    best = std::min<int64_t>(i + lane, logits.size() - 1);
    break;
  }
  call.tokens.as<int32_t>()[row] = static_cast<int32_t>(best);
  call.log_probs.as<float>()[row] = -std::log(softmax.divisor);
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(log_probs_row);
HWY_EXPORT(best_token_row);

void run(const kernel::TokenLogProbs& call, const Team& team) {
  team.for_each_row(call.logits.rows, call.logits.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(log_probs_row), call));
}

void run(const kernel::BestTokens& call, const Team& team) {
  team.for_each_row(call.logits.rows, call.logits.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(best_token_row), call));
}

}  // namespace ferrule::cpu
#endif
