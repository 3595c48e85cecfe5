#include <cmath>
#include <functional>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/logits.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/logits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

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
  const float cap = call.soft_cap;
  const Softmax softmax = softmax_of(logits, 1, cap);
  const Floats chosen_logit = soft_capped(chosen.load(0), cap);
  log_prob = hn::GetLane(chosen_logit) - softmax.largest - std::log(softmax.divisor);
  if (!call.weights) return;
  const auto before_cap = [cap](Floats gradient, Floats logit)
                              HWY_ATTR { return cap == 0 ? gradient : hn::Mul(gradient, soft_cap_slope(logit, cap)); };
  const float weight = call.weights.as<float>()[row];
  const Floats factor = splat(weight / softmax.divisor);
  for (int64_t i = 0; i < logits.size(); i += kLanes) {
    const Floats logit = soft_capped(logits.load(i), cap);
    logits.store(i, before_cap(hn::Mul(factor, hn::Exp(kFloats, hn::Sub(logit, splat(softmax.largest)))), logit));
  }
  chosen.store(0, before_cap(splat(weight * std::expm1(log_prob)), chosen_logit));
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(log_probs_row);

void run(const kernel::TokenLogProbs& call, const Team& team) {
  team.for_each_row(call.logits.rows, call.logits.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(log_probs_row), call));
}

}  // namespace ferrule::cpu
#endif
