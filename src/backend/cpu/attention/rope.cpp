// RoPE by itself. Its form that also norms is in norm.cpp.
#include <cmath>
#include <functional>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/attention/rope.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

void rotate_row(const kernel::RotateHeads& call, int64_t row) {
  const int64_t half = call.rotation.cols / 2;
  const Row cosines(call.rotation, row, 0, half);
  const Row sines(call.rotation, row, half, half);
  const Floats direction = splat(call.inverse ? -1 : 1);
  for (int64_t i = 0; i < half; i += kLanes) {
    const Floats cos = cosines.load(i);
    const Floats sin = hn::Mul(sines.load(i), direction);
    const auto turn = [&](const Row& pairs, int64_t col, Floats both_cos, Floats signed_sin) HWY_ATTR {
      const Floats x = pairs.load(col);
      pairs.store(col, hn::MulAdd(hn::Reverse2(kFloats, x), signed_sin, hn::Mul(x, both_cos)));
    };
    for (int64_t head = 0; head < call.heads; ++head) {
      if (call.interleaved) {
        const Row pairs(call.x, row, head * call.step, 2 * half);
        turn(pairs, 2 * i, hn::InterleaveWholeLower(kFloats, cos, cos),
             hn::InterleaveWholeLower(kFloats, hn::Neg(sin), sin));
        if (2 * i + kLanes >= pairs.size()) continue;
        turn(pairs, 2 * i + kLanes, hn::InterleaveWholeUpper(kFloats, cos, cos),
             hn::InterleaveWholeUpper(kFloats, hn::Neg(sin), sin));
      } else {
        const Row lows(call.x, row, head * call.step, half);
        const Row highs(call.x, row, head * call.step + half, half);
        const Floats low = lows.load(i);
        const Floats high = highs.load(i);
        lows.store(i, hn::NegMulAdd(high, sin, hn::Mul(low, cos)));
        highs.store(i, hn::MulAdd(low, sin, hn::Mul(high, cos)));
      }
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

HWY_EXPORT(rotate_row);

void run(const kernel::RopeTable& call, const Team& team) {
  // A sine and a cosine cost about as much as this many plain elements.
  constexpr int64_t kPairCost = 64;
  const int64_t half = call.frequencies.cols;
  team.for_each_row(call.rotation.rows, half * kPairCost, [&](int64_t row) {
    const auto position = static_cast<float>(call.positions.as<int32_t>()[row]);
    auto* rotation = call.rotation.as<float>(row);
    for (int64_t i = 0; i < half; ++i) {
      const float angle = position * call.frequencies.as<float>()[i];
      rotation[i] = call.magnitude * std::cos(angle);
      rotation[half + i] = call.magnitude * std::sin(angle);
    }
  });
}

void run(const kernel::RotateHeads& call, const Team& team) {
  team.for_each_row(call.x.rows, call.heads * call.rotation.cols,
                    std::bind_front(HWY_DYNAMIC_DISPATCH(rotate_row), call));
}

}  // namespace ferrule::cpu
#endif
