#include <algorithm>
#include <cmath>
#include <functional>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/basic.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/logits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

using Function = kernel::Map::Function;

class Operand {
 public:
  HWY_INLINE Operand(const Tensor& tensor, int64_t row) : row_(tensor, tensor.rows > 1 ? row : 0) {
    if (tensor && tensor.cols == 1) repeated_ = hn::GetLane(row_.load(0));
  }

  HWY_INLINE Floats load(int64_t col) const { return row_.size() > 1 ? row_.load(col) : splat(repeated_); }

 private:
  Row row_;
  float repeated_ = 1;
};

HWY_INLINE Floats apply(const kernel::Map& call, Floats a, Floats b) {
  const Floats scaled_a = hn::Mul(splat(call.alpha), a);
  const Floats scaled_b = hn::Mul(splat(call.beta), b);
  switch (call.function) {
    case Function::Sum:
      return hn::Add(scaled_a, scaled_b);
    case Function::Product:
      return hn::Mul(scaled_a, b);
    case Function::Quotient:
      return hn::Div(scaled_a, b);
    case Function::Larger:
      return hn::Max(a, scaled_b);
    case Function::AtLeast:
      return hn::IfThenElseZero(hn::Ge(a, scaled_b), splat(1));
    case Function::Log:
      return hn::Log(kFloats, a);
    case Function::Gated:
      return hn::Mul(scaled_a, sigmoid(scaled_b));
    case Function::SoftCap:
      return soft_capped(a, std::abs(call.alpha));
    case Function::Sigmoid:
      break;
  }
  return sigmoid(a);
}

void map_range(const kernel::Map& call, int64_t row, int64_t first, int64_t end) {
  const Operand a(call.a, row);
  const Operand b(call.b, row);
  const Row out(call.out, row);
  for (int64_t i = first; i < end; i += kLanes) out.store(i, apply(call, a.load(i), b.load(i)));
}

void sum_columns_row(const kernel::SumColumns& call, int64_t row) {
  const Row x(call.x, row);
  Floats sum = zeros();
  for (int64_t i = 0; i < x.size(); i += kLanes) sum = hn::Add(sum, x.load(i));
  *call.sums.as<float>(row) = sum_of(sum);
}

void softmax_row(const kernel::Softmax& call, int64_t row) {
  const Row x(call.x, row);
  const Row out(call.out, row);
  const auto [largest, divisor] = softmax_of(x);
  for (int64_t i = 0; i < x.size(); i += kLanes)
    out.store(i, hn::Div(exp_or_nan(hn::Sub(load_logits(x, i), splat(largest))), splat(divisor)));
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(map_range);
HWY_EXPORT(sum_columns_row);
HWY_EXPORT(softmax_row);

void run(const kernel::Map& call, const Team& team) {
  // Narrow rows would leave most lanes idle.
  kernel::Map flat = call;
  const auto flatten = [&](Tensor* tensor) {
    if (tensor->count() <= 1) return true;
    if (tensor->count() != call.out.count() || !tensor->contiguous()) return false;
    *tensor = tensor->reshaped(1, tensor->count());
    return true;
  };
  if (!std::ranges::all_of(std::array{&flat.a, &flat.b, &flat.out}, flatten)) flat = call;
  team.for_each_range(flat.out, std::bind_front(HWY_DYNAMIC_DISPATCH(map_range), flat));
}

void run(const kernel::SumColumns& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(sum_columns_row), call));
}

void run(const kernel::Softmax& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(softmax_row), call));
}

void run(const kernel::MarkColumns& call, const Team& team) {
  team.for_each_row(call.out.rows, call.out.cols, [&](int64_t row) {
    auto* out = call.out.as<float>(row);
    std::fill_n(out, call.out.cols, 0.0F);
    for (int64_t i = 0; i < call.columns.cols; ++i) out[call.columns.as<int32_t>(row)[i]] = 1;
  });
}

void run(const kernel::NumberUnits& call, const Team& /*team*/) {
  const auto* positions = call.positions.as<int32_t>();
  for (int32_t row = 0; row < call.ids.cols; ++row) {
    if (positions[row] == 0) number_units(call, call.ids.as<int32_t>(), positions, call.units.as<int32_t>(), row);
  }
}

}  // namespace ferrule::cpu
#endif
