// Mamba-2's gated norm. A group's sigmoids are kept on the stack between its two passes, as far as they fit.
#include <cmath>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/recurrent/group_norm.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

// One group of one row.
class Group {
 public:
  HWY_INLINE Group(const kernel::GatedGroupNorm& call, int64_t row, int64_t first)
      : x(call.x, row, first, call.group_size),
        gate(call.gate, row, first, call.group_size),
        weight(call.weight, 0, first, call.group_size) {
    for (int64_t col = 0; col < std::min(kKept, x.size()); col += kLanes)
      hn::Store(sigmoid(gate.load(col)), kFloats, &sigmoids_[col]);
  }

  HWY_INLINE Floats open(int64_t col) const {
    return HWY_LIKELY(col < kKept) ? hn::Load(kFloats, &sigmoids_[col]) : sigmoid(gate.load(col));
  }
  HWY_INLINE Floats gated(int64_t col) const { return hn::Mul(x.load(col), hn::Mul(gate.load(col), open(col))); }
  HWY_INLINE float inverse_rms(Floats squares, float eps) const {
    return 1 / std::sqrt(sum_of(squares) / static_cast<float>(x.size()) + eps);
  }

  Row x;
  Row gate;
  Row weight;

 private:
  static constexpr int64_t kKept = 2048;

  HWY_ALIGN std::array<float, kKept> sigmoids_;
};

void group_norm_row(const kernel::GatedGroupNorm& call, int64_t row) {
  for (int64_t first = 0; first < call.x.cols; first += call.group_size) {
    const Group group(call, row, first);
    const Row y(call.y, row, first, call.group_size);
    Floats squares = zeros();
    for (int64_t col = 0; col < y.size(); col += kLanes) {
      const Floats gated = group.gated(col);
      squares = hn::MulAdd(gated, gated, squares);
    }
    const Floats scale = splat(group.inverse_rms(squares, call.eps));
    for (int64_t col = 0; col < y.size(); col += kLanes)
      y.store(col, hn::Mul(hn::Mul(group.gated(col), scale), group.weight.load(col)));
  }
}

// It adds to `dweights`, if that is present.
void group_norm_backward_row(const kernel::GatedGroupNormBackward& call, int64_t row, const Tensor& dweights) {
  const int64_t size = call.forward.group_size;
  for (int64_t first = 0; first < call.dy.cols; first += size) {
    const Group group(call.forward, row, first);
    const Row dy(call.dy, row, first, size);
    const Row dx(call.dx, row, first, size);
    const Row dgate(call.dgate, row, first, size);
    const Row dweight(dweights, 0, first, size);
    Floats squares = zeros();
    Floats overlap = zeros();
    for (int64_t col = 0; col < size; col += kLanes) {
      const Floats gated = group.gated(col);
      squares = hn::MulAdd(gated, gated, squares);
      overlap = hn::MulAdd(hn::Mul(dy.load(col), group.weight.load(col)), gated, overlap);
    }
    const float scale = group.inverse_rms(squares, call.forward.eps);
    const Floats mean = splat(sum_of(overlap) * scale / static_cast<float>(size));
    for (int64_t col = 0; col < size; col += kLanes) {
      const Floats x = group.x.load(col);
      const Floats gate = group.gate.load(col);
      const Floats open = group.open(col);
      const Floats gradient = dy.load(col);
      const Floats normed = hn::Mul(hn::Mul(x, hn::Mul(gate, open)), splat(scale));
      const Floats dgated =
          hn::Mul(hn::NegMulAdd(normed, mean, hn::Mul(gradient, group.weight.load(col))), splat(scale));
      dx.store(col, hn::Mul(dgated, hn::Mul(gate, open)));
      dgate.store(col, hn::Mul(hn::Mul(dgated, x), silu_slope(gate, open)));
      if (dweight) dweight.add(col, hn::Mul(gradient, normed));
    }
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {
namespace {

HWY_EXPORT(group_norm_row);
HWY_EXPORT(group_norm_backward_row);

// The weight's gradient is summed over a fixed number of shares of the tokens, so it is the same for any thread count.
constexpr int64_t kShares = 64;

}  // namespace

void run(const kernel::GatedGroupNorm& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, [&](int64_t row) { HWY_DYNAMIC_DISPATCH(group_norm_row)(call, row); });
}

size_t scratch_bytes(const kernel::GatedGroupNormBackward& call, int /*threads*/) {
  return std::min(call.dy.rows, kShares) * call.dweight.cols * sizeof(float);
}

void run(const kernel::GatedGroupNormBackward& call, const Team& team) {
  const int64_t parts = std::min(call.dy.rows, kShares);
  const Tensor sums = Carver(team.scratch).take(DType::F32, parts, call.dweight.cols);
  team.for_each(parts, [&](int64_t part, int) {
    const Tensor sum = call.dweight ? sums.row_range(part, 1) : Tensor();
    std::fill_n(sum.as<float>(), sum.cols, 0.0F);
    const Range rows = share(call.dy.rows, parts, part);
    for (int64_t row = rows.first; row < rows.end; ++row) HWY_DYNAMIC_DISPATCH(group_norm_backward_row)(call, row, sum);
  });
  if (call.dweight) run(kernel::SumRows{sums, call.dweight}, team);
}

}  // namespace ferrule::cpu
#endif
