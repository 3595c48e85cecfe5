#include <cmath>
#include <functional>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/distillation.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/logits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using kernel::Divergence;

// log softmax(scale * logits), of the logits after their soft cap
class LogShares {
 public:
  HWY_INLINE LogShares(const Row& logits, float scale, float soft_cap) : scale_(scale) {
    const Softmax softmax = softmax_of(logits, scale, soft_cap);
    largest_ = softmax.largest;
    log_divisor_ = std::log(softmax.divisor);
  }

  // For what load_logits() gives. Lanes past the end are finite, and their exponential is 0.
  HWY_INLINE Floats of(Floats logits) const {
    const Floats shifted = hn::Max(hn::Sub(logits, splat(largest_)), splat(-1e20F));
    return hn::MulSub(splat(scale_), shifted, splat(log_divisor_));
  }

 private:
  float scale_;
  float largest_ = 0;
  float log_divisor_ = 0;
};

// log((e^a + e^b) / 2)
HWY_INLINE Floats log_of_mean(Floats a, Floats b) {
  const Floats rest = hn::MulAdd(splat(0.5F), exp_or_nan(hn::Neg(hn::Abs(hn::Sub(a, b)))), splat(0.5F));
  return hn::Add(hn::Max(a, b), hn::Log(kFloats, rest));
}

void distil_row(const kernel::DistilledScores& call, int64_t row) {
  const auto& [logits_of_all, targets, weights, scores, soft_cap] = call.student;
  const auto [divergence, temperature, share] = call.rule;
  const int32_t target = targets.as<int32_t>()[row];
  if (target < 0) {
    scores.as<float>()[row] = 0;
    if (weights) std::memset(logits_of_all.address(row), 0, logits_of_all.row_range(row, 1).bytes());
    return;
  }
  const Row logits(logits_of_all, row);
  const Row teacher_logits(call.teacher_logits, row);
  const LogShares hard(logits, 1, soft_cap);
  const LogShares student(logits, 1 / temperature, soft_cap);
  const LogShares teacher(teacher_logits, 1 / temperature, call.teacher_soft_cap);
  const bool mixed = divergence == Divergence::JensenShannon;

  double of_teacher = 0;
  double of_student = 0;
  for (int64_t i = 0; i < logits.size(); i += kLanes) {
    const Floats s = student.of(load_logits(logits, i, soft_cap));
    const Floats t = teacher.of(load_logits(teacher_logits, i, call.teacher_soft_cap));
    const Floats model = mixed ? log_of_mean(s, t) : s;
    of_teacher += sum_of(hn::Mul(exp_or_nan(t), hn::Sub(divergence == Divergence::CrossEntropy ? zeros() : t, model)));
    if (mixed) of_student += sum_of(hn::Mul(exp_or_nan(s), hn::Sub(s, model)));
  }
  const auto soft = static_cast<float>(mixed ? (of_teacher + of_student) / 2 : of_teacher);
  const float log_prob = hn::GetLane(hard.of(load_logits(logits, target, soft_cap)));
  scores.as<float>()[row] = (1 - share) * log_prob - share * temperature * temperature * soft;
  if (!weights) return;

  const float weight = weights.as<float>()[row];
  for (int64_t i = 0; i < logits.size(); i += kLanes) {
    const Floats logit = load_logits(logits, i, soft_cap);
    const Floats s = student.of(logit);
    const Floats t = teacher.of(load_logits(teacher_logits, i, call.teacher_soft_cap));
    const Floats excess = hn::Sub(s, mixed ? hn::Add(log_of_mean(s, t), splat(static_cast<float>(of_student))) : s);
    const Floats slope =
        mixed ? hn::Mul(hn::Mul(splat(0.5F), exp_or_nan(s)), excess) : hn::Sub(exp_or_nan(s), exp_or_nan(t));
    const auto chosen = hn::Eq(hn::Iota(kFloats, 0), splat(static_cast<float>(target - i)));
    const Floats missed = hn::Sub(exp_or_nan(hard.of(logit)), hn::IfThenElseZero(chosen, splat(1)));
    const Floats gradient =
        hn::MulAdd(splat(weight * share * temperature), slope, hn::Mul(splat(weight * (1 - share)), missed));
    logits.store(i, soft_cap == 0 ? gradient : hn::Mul(gradient, soft_cap_slope(logit, soft_cap)));
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(distil_row);

void run(const kernel::DistilledScores& call, const Team& team) {
  const Tensor& logits = call.student.logits;
  team.for_each_row(logits.rows, logits.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(distil_row), call));
}

}  // namespace ferrule::cpu
#endif
