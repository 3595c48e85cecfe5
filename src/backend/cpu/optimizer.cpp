#include <functional>
#include <numeric>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// Float32 sums stay short, and add up in double precision.
double sum_squares(const Tensor& tensor, Range range) {
  constexpr int64_t kBlock = 8 * kLanes;
  double total = 0;
  for (int64_t first = range.first; first < range.end; first += kBlock) {
    const Row x(tensor, 0, first, std::min(kBlock, range.end - first));
    total += dot(x, x);
  }
  return total;
}

void adamw_range(const kernel::AdamW& call, int64_t row, int64_t first, int64_t end) {
  const Row masters(call.master, row);
  const Row gradients(call.gradient, row);
  const Row ms(call.m, row);
  const Row vs(call.v, row);
  const Row working(call.working, row);
  for (int64_t i = first; i < end; i += kLanes) {
    const Floats g = hn::Mul(gradients.load(i), splat(call.gradient_scale));
    const Floats m = hn::MulAdd(splat(call.beta1), ms.load(i), hn::Mul(splat(1 - call.beta1), g));
    const Floats v = hn::MulAdd(splat(call.beta2), vs.load(i), hn::Mul(splat(1 - call.beta2), hn::Mul(g, g)));
    const Floats spread = hn::Add(hn::Sqrt(hn::Mul(v, splat(1 / call.correction2))), splat(call.eps));
    const Floats old = masters.load(i);
    const Floats step =
        hn::MulAdd(splat(call.weight_decay), old, hn::Div(hn::Mul(m, splat(1 / call.correction1)), spread));
    const Floats master = hn::NegMulAdd(splat(call.learning_rate), step, old);
    ms.store(i, m);
    vs.store(i, v);
    masters.store(i, master);
    gradients.store(i, zeros());
    if (working) working.store(i, master);
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(sum_squares);
HWY_EXPORT(adamw_range);

size_t scratch_bytes(const kernel::SumSquares& /*call*/, int threads) { return threads * sizeof(double); }

void run(const kernel::SumSquares& call, const Team& team) {
  auto* sums = Carver(team.scratch).take<double>(team.threads);
  team.for_each(team.threads, [&](int64_t part, int) {
    sums[part] = HWY_DYNAMIC_DISPATCH(sum_squares)(call.x, share(call.x.cols, team.threads, part, 1024));
  });
  *call.total.as<float>() = static_cast<float>(std::accumulate(sums, sums + team.threads, 0.0));
}

void run(const kernel::AdamW& call, const Team& team) {
  team.for_each_range(call.master, std::bind_front(HWY_DYNAMIC_DISPATCH(adamw_range), call));
}

}  // namespace ferrule::cpu
#endif
