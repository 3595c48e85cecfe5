// Norms: of whole rows, of gated heads, and of the heads that RoPE then rotates.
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

// A norm's weight, with the offset of a zero-centred norm. A norm without a weight multiplies by 1.
struct Weight {
  HWY_INLINE Floats load(int64_t col) const { return stored ? hn::Add(stored.load(col), splat(offset)) : splat(1); }

  Row stored;
  float offset = 0;
};

// dx = carried + the gradient that dy sends to x; dweight += its own. Either of those two may be absent.
void norm_backward(const Row x, const Weight weight, float eps, const Row dy, const Row carried, const Row dx,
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
  const Weight weight = {Row(call.weight, 0), call.weight_offset};
  const Row y(call.y, row);
  for (int64_t i = 0; i < sum.size(); i += kLanes) y.store(i, hn::Mul(hn::Mul(sum.load(i), scale), weight.load(i)));
}

void add_norm_backward_row(const kernel::AddRmsNormBackward& call, int64_t row, const Tensor& dweight) {
  norm_backward(Row(call.sum, row), {Row(call.weight, 0), call.weight_offset}, call.eps, Row(call.dy, row),
                Row(call.dsum, row), Row(call.dx, row), Row(dweight, 0));
}

void add_normed_row(const kernel::AddNormed& call, int64_t row) {
  const Row x(call.x, row);
  const Row update(call.update, row);
  const Row out(call.out, row);
  const Weight weight = {Row(call.weight, 0), call.weight_offset};
  const Floats inverse = splat(inverse_rms(update, call.eps));
  const Floats scale = splat(call.scale ? *call.scale.as<float>() : 1);
  for (int64_t i = 0; i < x.size(); i += kLanes) {
    out.store(i, hn::Mul(scale, hn::MulAdd(hn::Mul(update.load(i), inverse), weight.load(i), x.load(i))));
  }
}

void gated_norm_row(const kernel::GatedRmsNorm& call, int64_t row) {
  const Row weight(call.weight, 0);
  for (int64_t first = 0; first < call.x.cols; first += weight.size()) {
    const Row x(call.x, row, first, weight.size());
    const Row gates(call.gate, row, first, weight.size());
    const Row y(call.y, row, first, weight.size());
    const Floats scale = splat(inverse_rms(x, call.eps));
    for (int64_t i = 0; i < x.size(); i += kLanes) {
      const Floats gate = gates.load(i);
      y.store(i, hn::Mul(hn::Mul(hn::Mul(x.load(i), scale), weight.load(i)), hn::Mul(gate, sigmoid(gate))));
    }
  }
}

// `room` holds one head in float32.
void gated_norm_backward_row(const kernel::GatedRmsNormBackward& call, int64_t row, const Tensor& dweight,
                             const Tensor& room) {
  const kernel::GatedRmsNorm& forward = call.forward;
  const Row weight(forward.weight, 0);
  const Row dnormed(room, 0);
  for (int64_t first = 0; first < call.dy.cols; first += weight.size()) {
    const Row x(forward.x, row, first, weight.size());
    const Row gates(forward.gate, row, first, weight.size());
    const Row dy(call.dy, row, first, weight.size());
    const Row dgate(call.dgate, row, first, weight.size());
    const Floats scale = splat(inverse_rms(x, forward.eps));
    for (int64_t i = 0; i < x.size(); i += kLanes) {
      const Floats gate = gates.load(i);
      const Floats open = sigmoid(gate);
      const Floats gradient = dy.load(i);
      const Floats normed = hn::Mul(hn::Mul(x.load(i), scale), weight.load(i));
      dgate.store(i, hn::Mul(hn::Mul(gradient, normed), silu_slope(gate, open)));
      dnormed.store(i, hn::Mul(gradient, hn::Mul(gate, open)));
    }
    norm_backward(x, {weight}, forward.eps, dnormed, Row(Tensor(), 0), Row(call.dx, row, first, weight.size()),
                  Row(dweight, 0));
  }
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

// The two halves of a head's rotated elements, which pair up.
struct Halves {
  HWY_INLINE Halves(const Tensor& tensor, int64_t row, int64_t first, int64_t size)
      : low(tensor, row, first, size / 2), high(tensor, row, first + size / 2, size / 2) {}

  Row low;
  Row high;
};

void norm_rope_row(const kernel::NormRope& call, int64_t row) {
  const int64_t size = call.head_dim();
  const int64_t rotated = call.rotation.cols;
  const Halves rotation(call.rotation, row, 0, rotated);
  const Floats offset = splat(call.weight_offset);
  for (int64_t first = 0; first < call.qk.cols; first += size) {
    const Halves x(call.qk, row, first, rotated);
    const Halves out(call.out, row, first, rotated);
    const Tensor& head_weight = first < call.query_heads * size ? call.q_weight : call.k_weight;
    const Halves weight(head_weight, 0, 0, rotated);
    const Floats scale = splat(weight.low ? inverse_rms(Row(call.qk, row, first, size), call.eps) : 1);
    for (int64_t i = 0; i < rotated / 2; i += kLanes) {
      Floats low = x.low.load(i);
      Floats high = x.high.load(i);
      if (weight.low) {
        low = hn::Mul(hn::Mul(low, scale), hn::Add(weight.low.load(i), offset));
        high = hn::Mul(hn::Mul(high, scale), hn::Add(weight.high.load(i), offset));
      }
      const Floats cos = rotation.low.load(i);
      const Floats sin = rotation.high.load(i);
      out.low.store(i, hn::NegMulAdd(high, sin, hn::Mul(low, cos)));
      out.high.store(i, hn::MulAdd(low, sin, hn::Mul(high, cos)));
    }
    for (int64_t i = rotated; i < size; i += kLanes) {
      Floats values = Row(call.qk, row, first, size).load(i);
      if (head_weight) values = hn::Mul(hn::Mul(values, scale), hn::Add(Row(head_weight, 0).load(i), offset));
      Row(call.out, row, first, size).store(i, values);
    }
  }
  for (int64_t first = 0; call.v && first < call.v.cols; first += size) {
    const Row v(call.v, row, first, size);
    const Row out(call.v_out, row, first, size);
    const Floats scale = splat(inverse_rms(v, call.eps));
    for (int64_t i = 0; i < size; i += kLanes) out.store(i, hn::Mul(v.load(i), scale));
  }
}

// `dweights` is absent or [dq_weight | dk_weight]. `turned` has room for one head in float32.
void norm_rope_backward_row(const kernel::NormRopeBackward& call, int64_t row, const Tensor& dweights,
                            const Tensor& turned) {
  const kernel::NormRope& forward = call.forward;
  const int64_t size = forward.head_dim();
  const int64_t rotated = forward.rotation.cols;
  const Halves rotation(forward.rotation, row, 0, rotated);
  for (int64_t first = 0; first < call.dqk.cols; first += size) {
    const Halves dout(call.dqk, row, first, rotated);
    const Halves dy = forward.q_weight ? Halves(turned, 0, 0, rotated) : dout;
    for (int64_t i = 0; i < rotated / 2; i += kLanes) {
      const Floats low = dout.low.load(i);
      const Floats high = dout.high.load(i);
      const Floats cos = rotation.low.load(i);
      const Floats sin = rotation.high.load(i);
      dy.low.store(i, hn::MulAdd(high, sin, hn::Mul(low, cos)));
      dy.high.store(i, hn::NegMulAdd(low, sin, hn::Mul(high, cos)));
    }
    if (!forward.q_weight) continue;
    for (int64_t i = rotated; i < size; i += kLanes) Row(turned, 0).store(i, Row(call.dqk, row, first, size).load(i));
    const bool is_query = first < forward.query_heads * size;
    norm_backward(Row(forward.qk, row, first, size),
                  {Row(is_query ? forward.q_weight : forward.k_weight, 0), forward.weight_offset}, forward.eps,
                  Row(turned, 0), Row(Tensor(), 0), Row(call.dqk, row, first, size),
                  Row(dweights, 0, is_query ? 0 : size, size));
  }
  const Row absent(Tensor(), 0);
  for (int64_t first = 0; forward.v && first < forward.v.cols; first += size) {
    const Row dv(call.dv, row, first, size);
    norm_backward(Row(forward.v, row, first, size), {absent}, forward.eps, dv, absent, dv, absent);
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
HWY_EXPORT(add_normed_row);
HWY_EXPORT(gated_norm_row);
HWY_EXPORT(gated_norm_backward_row);
HWY_EXPORT(layer_norm_row);
HWY_EXPORT(norm_rope_row);
HWY_EXPORT(norm_rope_backward_row);

// A weight's gradient is summed over a fixed number of shares of the tokens, so it is the same for any thread count.
constexpr int64_t kShares = 64;

// Float32 rows, each on cache lines of its own.
Tensor separate_rows(Carver& carver, int64_t rows, int64_t cols) {
  const int64_t stride = round_up<int64_t>(cols, Carver::kCacheLineBytes / sizeof(float));
  return carver.take(DType::F32, rows, stride).col_range(0, cols);
}

// Either width may be 0.
struct BackwardBuffers {
  BackwardBuffers(Carver& carver, int64_t tokens, int64_t weight_cols, int64_t head_dim, int threads)
      : sums(weight_cols > 0 ? separate_rows(carver, std::min(tokens, kShares), weight_cols) : Tensor()),
        heads(separate_rows(carver, threads, head_dim)) {}
  BackwardBuffers(Carver& carver, const kernel::AddRmsNormBackward& call, int threads)
      : BackwardBuffers(carver, call.dy.rows, call.dweight.cols, 0, threads) {}
  BackwardBuffers(Carver& carver, const kernel::GatedRmsNormBackward& call, int threads)
      : BackwardBuffers(carver, call.dy.rows, call.dweight.cols, call.forward.weight.cols, threads) {}
  BackwardBuffers(Carver& carver, const kernel::NormRopeBackward& call, int threads)
      : BackwardBuffers(carver, call.dqk.rows, 2 * std::max(call.dq_weight.cols, call.dk_weight.cols),
                        call.forward.head_dim(), threads) {}

  // Runs work(row, its share's row of `sums` if present, room for a head).
  template <class Work>
  void for_each_row(int64_t rows, const Team& team, const Work& work) const {
    const int64_t parts = std::min(rows, kShares);
    team.for_each(parts, [&](int64_t part, int thread) {
      const Tensor sum = sums ? sums.row_range(part, 1) : sums;
      std::fill_n(sum.as<float>(), sum.cols, 0.0F);
      const Range range = share(rows, parts, part);
      for (int64_t row = range.first; row < range.end; ++row) work(row, sum, heads.row_range(thread, 1));
    });
  }

  Tensor sums;
  Tensor heads;
};

}  // namespace

void run(const kernel::AddRmsNorm& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(add_norm_row), call));
}

size_t scratch_bytes(const kernel::AddRmsNormBackward& call, int threads) {
  return bytes_of<BackwardBuffers>(call, threads);
}

void run(const kernel::AddRmsNormBackward& call, const Team& team) {
  const auto buffers = team.buffers<BackwardBuffers>(0, call, team.threads);
  buffers.for_each_row(call.sum.rows, team, [&](int64_t row, const Tensor& dweight, const Tensor&) {
    HWY_DYNAMIC_DISPATCH(add_norm_backward_row)(call, row, dweight);
  });
  if (call.dweight) run(kernel::SumRows{buffers.sums, call.dweight}, team);
}

void run(const kernel::AddNormed& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(add_normed_row), call));
}

void run(const kernel::GatedRmsNorm& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(gated_norm_row), call));
}

size_t scratch_bytes(const kernel::GatedRmsNormBackward& call, int threads) {
  return bytes_of<BackwardBuffers>(call, threads);
}

void run(const kernel::GatedRmsNormBackward& call, const Team& team) {
  const auto buffers = team.buffers<BackwardBuffers>(0, call, team.threads);
  buffers.for_each_row(call.dy.rows, team, std::bind_front(HWY_DYNAMIC_DISPATCH(gated_norm_backward_row), call));
  if (call.dweight) run(kernel::SumRows{buffers.sums, call.dweight}, team);
}

void run(const kernel::LayerNorm& call, const Team& team) {
  team.for_each_row(call.x.rows, call.x.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(layer_norm_row), call));
}

void run(const kernel::NormRope& call, const Team& team) {
  team.for_each_row(call.qk.rows, call.qk.cols, std::bind_front(HWY_DYNAMIC_DISPATCH(norm_rope_row), call));
}

size_t scratch_bytes(const kernel::NormRopeBackward& call, int threads) {
  return bytes_of<BackwardBuffers>(call, threads);
}

void run(const kernel::NormRopeBackward& call, const Team& team) {
  const auto buffers = team.buffers<BackwardBuffers>(0, call, team.threads);
  buffers.for_each_row(call.dqk.rows, team, std::bind_front(HWY_DYNAMIC_DISPATCH(norm_rope_backward_row), call));
  const int64_t size = call.forward.head_dim();
  if (call.dq_weight) run(kernel::SumRows{buffers.sums.col_range(0, size), call.dq_weight}, team);
  if (call.dk_weight) run(kernel::SumRows{buffers.sums.col_range(size, size), call.dk_weight}, team);
}

}  // namespace ferrule::cpu
#endif
