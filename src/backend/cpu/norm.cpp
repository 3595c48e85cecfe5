// Norms, of whole rows and of the heads that RoPE then rotates.
#include <cmath>
#include <functional>

#include "backend/cpu/kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE float inverse_rms(const Row& x, float eps) {
  return 1 / std::sqrt(dot(x, x) / static_cast<float>(x.size()) + eps);
}

// dx = carried + the gradient that dy sends to x; dweight += its own. Either of those two may be absent.
void norm_backward(const Row x, const Row weight, float eps, const Row dy, const Row carried, const Row dx,
                   const Row dweight) {
  Floats squares = zeros();
  Floats overlap = zeros();
  for (int64_t i = 0; i < x.size(); i += kLanes) {
    const Floats value = x.load(i);
    squares = hn::MulAdd(value, value, squares);
    overlap = hn::MulAdd(hn::Mul(dy.load(i), weight.load(i)), value, overlap);
  }
  const auto size = static_cast<float>(x.size());
  const float scale = 1 / std::sqrt(sum_of(squares) / size + eps);
  const Floats mean = splat(sum_of(overlap) * scale / size);
  for (int64_t i = 0; i < x.size(); i += kLanes) {
    const Floats normed = hn::Mul(x.load(i), splat(scale));
    const Floats gradient = dy.load(i);
    const Floats centered = hn::NegMulAdd(normed, mean, hn::Mul(gradient, weight.load(i)));
    dx.store(i, hn::MulAdd(centered, splat(scale), carried ? carried.load(i) : zeros()));
    if (dweight) dweight.add(i, hn::Mul(gradient, normed));
  }
}

void add_norm_row(const kernel::AddRmsNorm& call, int64_t row) {
  const Row sum(call.update ? call.sum : call.x, row);
  if (call.update) {
    const Row x(call.x, row);
    const Row update(call.update, row);
    for (int64_t i = 0; i < sum.size(); i += kLanes) sum.store(i, hn::Add(x.load(i), update.load(i)));
  }
  const Floats scale = splat(inverse_rms(sum, call.eps));
  const Row weight(call.weight, 0);
  const Row y(call.y, row);
  for (int64_t i = 0; i < sum.size(); i += kLanes) y.store(i, hn::Mul(hn::Mul(sum.load(i), scale), weight.load(i)));
}

void add_norm_backward_row(const kernel::AddRmsNormBackward& call, int64_t row, const Tensor& dweight) {
  norm_backward(Row(call.sum, row), Row(call.weight, 0), call.eps, Row(call.dy, row), Row(call.dsum, row),
                Row(call.dx, row), Row(dweight, 0));
}

void layer_norm_row(const kernel::LayerNorm& call, int64_t row) {
  const Row x(call.x, row);
  const auto size = static_cast<float>(x.size());
  Floats sum = zeros();
  for (int64_t i = 0; i < x.size(); i += kLanes) sum = hn::Add(sum, x.load(i));
  const Floats mean = splat(sum_of(sum) / size);
  Floats squares = zeros();
  for (int64_t i = 0; i < x.size(); i += kLanes) {
    const Floats centered = hn::MaskedSub(hn::FirstN(kFloats, std::min(kLanes, x.size() - i)), x.load(i), mean);
    squares = hn::MulAdd(centered, centered, squares);
  }
  const Floats scale = splat(1 / std::sqrt(sum_of(squares) / size + call.eps));
  const Row weight(call.weight, 0);
  const Row bias(call.bias, 0);
  const Row y(call.y, row);
  for (int64_t i = 0; i < x.size(); i += kLanes) {
    y.store(i, hn::MulAdd(hn::Mul(hn::Sub(x.load(i), mean), scale), weight.load(i), bias.load(i)));
  }
}

// The two halves of a head, whose elements pair up.
struct Halves {
  HWY_INLINE Halves(const Tensor& tensor, int64_t row, int64_t first, int64_t size)
      : low(tensor, row, first, size / 2), high(tensor, row, first + size / 2, size / 2) {}

  Row low;
  Row high;
};

void norm_rope_row(const kernel::NormRope& call, int64_t row) {
  const int64_t size = call.rotation.cols;
  const Halves rotation(call.rotation, row, 0, size);
  for (int64_t first = 0; first < call.qk.cols; first += size) {
    const Halves x(call.qk, row, first, size);
    const Halves out(call.out, row, first, size);
    const Halves weight(first < call.query_heads * size ? call.q_weight : call.k_weight, 0, 0, size);
    const Floats scale = splat(weight.low ? inverse_rms(Row(call.qk, row, first, size), call.eps) : 1);
    for (int64_t i = 0; i < size / 2; i += kLanes) {
      Floats low = x.low.load(i);
      Floats high = x.high.load(i);
      if (weight.low) {
        low = hn::Mul(hn::Mul(low, scale), weight.low.load(i));
        high = hn::Mul(hn::Mul(high, scale), weight.high.load(i));
      }
      const Floats cos = rotation.low.load(i);
      const Floats sin = rotation.high.load(i);
      out.low.store(i, hn::NegMulAdd(high, sin, hn::Mul(low, cos)));
      out.high.store(i, hn::MulAdd(low, sin, hn::Mul(high, cos)));
    }
  }
}

// `dweights` is absent or [dq_weight | dk_weight]. `turned` has room for one head in float32.
void norm_rope_backward_row(const kernel::NormRopeBackward& call, int64_t row, const Tensor& dweights,
                            const Tensor& turned) {
  const kernel::NormRope& forward = call.forward;
  const int64_t size = forward.rotation.cols;
  const Halves rotation(forward.rotation, row, 0, size);
  for (int64_t first = 0; first < call.dqk.cols; first += size) {
    const Halves dout(call.dqk, row, first, size);
    const Halves dy = forward.q_weight ? Halves(turned, 0, 0, size) : dout;
    for (int64_t i = 0; i < size / 2; i += kLanes) {
      const Floats low = dout.low.load(i);
      const Floats high = dout.high.load(i);
      const Floats cos = rotation.low.load(i);
      const Floats sin = rotation.high.load(i);
      dy.low.store(i, hn::MulAdd(high, sin, hn::Mul(low, cos)));
      dy.high.store(i, hn::NegMulAdd(low, sin, hn::Mul(high, cos)));
    }
    if (!forward.q_weight) continue;
    const bool is_query = first < forward.query_heads * size;
    norm_backward(Row(forward.qk, row, first, size), Row(is_query ? forward.q_weight : forward.k_weight, 0),
                  forward.eps, Row(turned, 0), Row(Tensor(), 0), Row(call.dqk, row, first, size),
                  Row(dweights, 0, is_query ? 0 : size, size));
  }
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ferrule::cpu {

namespace {

HWY_EXPORT(add_norm_row);
HWY_EXPORT(add_norm_backward_row);
HWY_EXPORT(layer_norm_row);
HWY_EXPORT(norm_rope_row);
HWY_EXPORT(norm_rope_backward_row);

// A float32 row for each of the team's shares of the tokens, on cache lines of its own.
Tensor row_per_share(Carver& carver, int threads, int64_t cols) {
  Tensor rows = carver.take(DType::F32, threads, round_up<int64_t>(cols, Carver::kCacheLineBytes / sizeof(float)));
  rows.cols = cols;
  return rows;
}

struct NormSums {
  NormSums(Carver& carver, const kernel::AddRmsNormBackward& call, int threads)
      : dweight(call.dweight ? row_per_share(carver, threads, call.sum.cols) : Tensor()) {}

  Tensor dweight;
};

struct RopeBuffers {
  RopeBuffers(Carver& carver, const kernel::NormRopeBackward& call, int threads)
      : dweights(call.dq_weight ? row_per_share(carver, threads, 2 * call.forward.rotation.cols) : Tensor()),
        turned(row_per_share(carver, threads, call.forward.rotation.cols)) {}

  Tensor dweights;
  Tensor turned;
};

// Runs work(row, part, sum) over fixed shares of the rows. Each has its own row of `sums`, if present, from zero.
template <class Work>
void for_each_share(int64_t rows, const Tensor& sums, const Team& team, const Work& work) {
  if (sums) run(kernel::Zero{sums}, team);
  const int64_t parts = std::min<int64_t>(team.threads, rows);
  team.for_each(parts, [&](int64_t part, int) {
    const Range range = share(rows, parts, part);
    for (int64_t row = range.first; row < range.end; ++row) work(row, part, sums ? sums.row_range(part, 1) : sums);
  });
}

}  // namespace

void run(const kernel::AddRmsNorm& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(add_norm_row), call));
}

size_t scratch_bytes(const kernel::AddRmsNormBackward& call, int threads) { return bytes_of<NormSums>(call, threads); }

void run(const kernel::AddRmsNormBackward& call, const Team& team) {
  const auto sums = team.buffers<NormSums>(0, call, team.threads);
  for_each_share(call.sum.rows, sums.dweight, team, [&](int64_t row, int64_t, const Tensor& dweight) {
    HWY_DYNAMIC_DISPATCH(add_norm_backward_row)(call, row, dweight);
  });
  if (call.dweight) run(kernel::SumRows{sums.dweight, call.dweight}, team);
}

void run(const kernel::LayerNorm& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(layer_norm_row), call));
}

void run(const kernel::NormRope& call, const Team& team) {
  team.for_each_row(call.qk.rows, call.qk.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(norm_rope_row), call));
}

size_t scratch_bytes(const kernel::NormRopeBackward& call, int threads) { return bytes_of<RopeBuffers>(call, threads); }

void run(const kernel::NormRopeBackward& call, const Team& team) {
  const auto buffers = team.buffers<RopeBuffers>(0, call, team.threads);
  for_each_share(call.dqk.rows, buffers.dweights, team, [&](int64_t row, int64_t part, const Tensor& dweights) {
    HWY_DYNAMIC_DISPATCH(norm_rope_backward_row)(call, row, dweights, buffers.turned.row_range(part, 1));
  });
  if (!call.dq_weight) return;
  const int64_t size = call.forward.rotation.cols;
  run(kernel::SumRows{buffers.dweights.col_range(0, size), call.dq_weight}, team);
  run(kernel::SumRows{buffers.dweights.col_range(size, size), call.dk_weight}, team);
}

}  // namespace ferrule::cpu
#endif
