// What an MLP applies between its GEMMs: SwiGLU, GeGLU, gpt-oss's clamped SwiGLU, and squared ReLU.
#include <functional>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/activations.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using Kind = kernel::Activation::Kind;

// GELU's tanh approximation is x * sigmoid(x * (kGeluLinear + kGeluCubic * x^2)).
constexpr float kGeluLinear = 1.5957691216F;  // 2 * sqrt(2 / pi)
constexpr float kGeluCubic = 0.0713548163F;   // 0.044715 times that

// Every gated activation is gate * sigmoid(argument) * factor.
template <Kind kKind>
struct Gating {
  HWY_INLINE Gating(const kernel::Activation& activation, Floats stored_gate, Floats up)
      : gate(stored_gate), argument(gate), argument_slope(splat(1)), factor(up) {
    if constexpr (kKind == Kind::GeGlu) {
      const Floats square = hn::Mul(gate, gate);
      argument = hn::Mul(gate, hn::MulAdd(splat(kGeluCubic), square, splat(kGeluLinear)));
      argument_slope = hn::MulAdd(splat(3 * kGeluCubic), square, splat(kGeluLinear));
    } else if constexpr (kKind == Kind::ClampedSwiGlu) {
      // Comparisons keep a NaN, which Min and Max might drop.
      const Floats limit = splat(activation.limit);
      gate = hn::IfThenElse(hn::Gt(gate, limit), limit, gate);
      argument_slope = splat(activation.alpha);
      argument = hn::Mul(argument_slope, gate);
      factor = hn::Add(hn::IfThenElse(hn::Gt(hn::Abs(up), limit), hn::CopySignToAbs(limit, up), up), splat(1));
    }
  }

  Floats gate;
  Floats argument;
  Floats argument_slope;
  Floats factor;
};

template <Kind kKind>
void gated_range(const kernel::Activate& call, int64_t row, int64_t first, int64_t end) {
  const kernel::Activation activation = call.activation;
  const Row out(call.out, row);
  const Row gates(call.gate_up, row, 0, out.size());
  const Row ups(call.gate_up, row, out.size(), out.size());
  for (int64_t i = first; i < end; i += kLanes) {
    const Gating<kKind> in(activation, gates.load(i), ups.load(i));
    out.store(i, hn::Mul(hn::Mul(in.gate, sigmoid(in.argument)), in.factor));
  }
}

template <Kind kKind>
void gated_backward_range(const kernel::ActivateBackward& call, int64_t row, int64_t first, int64_t end) {
  const kernel::Activation activation = call.activation;
  const Row dout(call.dout, row);
  const Row gates(call.gate_up, row, 0, dout.size());
  const Row ups(call.gate_up, row, dout.size(), dout.size());
  const Row dgates(call.dgate_up, row, 0, dout.size());
  const Row dups(call.dgate_up, row, dout.size(), dout.size());
  for (int64_t i = first; i < end; i += kLanes) {
    const Floats gate = gates.load(i);
    const Floats up = ups.load(i);
    const Gating<kKind> in(activation, gate, up);
    const Floats open = sigmoid(in.argument);
    const Floats gradient = dout.load(i);
    Floats dgate = hn::Mul(hn::Mul(gradient, in.factor), silu_slope(hn::Mul(in.gate, in.argument_slope), open));
    Floats dup = hn::Mul(hn::Mul(gradient, open), in.gate);
    if constexpr (kKind == Kind::ClampedSwiGlu) {
      dgate = hn::IfThenZeroElse(hn::Gt(gate, splat(activation.limit)), dgate);
      dup = hn::IfThenZeroElse(hn::Gt(hn::Abs(up), splat(activation.limit)), dup);
    }
    dgates.store(i, dgate);
    dups.store(i, dup);
  }
}

// It keeps a NaN, which Max might drop.
HWY_INLINE Floats relu(Floats x) { return hn::IfThenZeroElse(hn::Lt(x, zeros()), x); }

void activate_range(const kernel::Activate& call, int64_t row, int64_t first, int64_t end) {
  const Kind kind = call.activation.kind;
  if (kind == Kind::SwiGlu) return gated_range<Kind::SwiGlu>(call, row, first, end);
  if (kind == Kind::GeGlu) return gated_range<Kind::GeGlu>(call, row, first, end);
  if (kind == Kind::ClampedSwiGlu) return gated_range<Kind::ClampedSwiGlu>(call, row, first, end);
  const Row ups(call.gate_up, row);
  const Row out(call.out, row);
  for (int64_t i = first; i < end; i += kLanes) {
    const Floats positive = relu(ups.load(i));
    out.store(i, hn::Mul(positive, positive));
  }
}

void activate_backward_range(const kernel::ActivateBackward& call, int64_t row, int64_t first, int64_t end) {
  const Kind kind = call.activation.kind;
  if (kind == Kind::SwiGlu) return gated_backward_range<Kind::SwiGlu>(call, row, first, end);
  if (kind == Kind::GeGlu) return gated_backward_range<Kind::GeGlu>(call, row, first, end);
  if (kind == Kind::ClampedSwiGlu) return gated_backward_range<Kind::ClampedSwiGlu>(call, row, first, end);
  const Row ups(call.gate_up, row);
  const Row dout(call.dout, row);
  const Row dups(call.dgate_up, row);
  for (int64_t i = first; i < end; i += kLanes) {
    dups.store(i, hn::Mul(hn::Mul(splat(2), relu(ups.load(i))), dout.load(i)));
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(activate_range);
HWY_EXPORT(activate_backward_range);

void run(const kernel::Activate& call, const Team& team) {
  team.for_each_range(call.out, std::bind_front(HWY_DYNAMIC_DISPATCH(activate_range), call));
}

void run(const kernel::ActivateBackward& call, const Team& team) {
  team.for_each_range(call.dout, std::bind_front(HWY_DYNAMIC_DISPATCH(activate_backward_range), call));
}

}  // namespace ferrule::cpu
#endif
