#include "backend/mlx_tolerance.h"

namespace ferrule::testing {
namespace {

struct Roundings {
  DType type = DType::F32;
  int count = 0;  // of values about as large as the results, beyond the last rounding
};

template <class Call>
Roundings roundings_of(const Call& /*call*/) {
  return {};
}

// A product has its operands' type before it is scaled, added to something or widened. A weight's gradient is computed
// in float32.
Roundings roundings_of(const kernel::Matmul& call) {
  const bool goes_on = call.alpha != 1 || call.bias || call.accumulate || call.c.dtype != call.a.dtype;
  return {call.a.dtype, goes_on && !call.transpose_a ? 2 : 0};
}
Roundings roundings_of(const kernel::GroupedMatmul& call) {
  return {call.a.dtype, call.alpha != 1 || call.bias || call.accumulate ? 2 : 0};
}

// A norm is rounded before its weight, and again before a rotation, a gate or a sum.
Roundings roundings_of(const kernel::AddRmsNorm& call) { return {call.x.dtype, 1}; }
Roundings roundings_of(const kernel::AddNormed& call) { return {call.x.dtype, 2}; }
Roundings roundings_of(const kernel::GatedRmsNorm& call) { return {call.x.dtype, 2}; }
Roundings roundings_of(const kernel::NormRope& call) { return {call.qk.dtype, call.q_weight ? 2 : 0}; }

// MLX takes sinks in the queries' type.
Roundings roundings_of(const kernel::Attention& call) { return {call.in.q.dtype, call.in.sinks ? 1 : 0}; }
// Without a fused kernel, decoding rounds the scaled query and the scores, and exp() enlarges that error.
Roundings roundings_of(const kernel::PagedAttention& call) { return {call.in.q.dtype, 4}; }
// The twin starts from the stored output, which is rounded. MLX computes it again.
Roundings roundings_of(const kernel::AttentionBackward& call) { return {call.dout.dtype, 4}; }

}  // namespace

void allow_for_mlx(const Kernel& call, Outcomes& outcomes) {
  const auto [type, count] = std::visit([](const auto& one) { return roundings_of(one); }, call);
  const auto* paged = std::get_if<kernel::PagedAttention>(&call);
  if (type == DType::F32) return;
  for (Outcome& outcome : outcomes) {
    if (paged != nullptr && outcome.tensor != paged->out) continue;
    // The tests' inputs are near 1, and so are intermediate values whose sum happens to cancel.
    double largest = 1;
    for (const double value : outcome.value.values) {
      if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    }
    for (double& slack : outcome.slack.values) slack += count * roundoff(type) * largest;
  }
}

}  // namespace ferrule::testing
