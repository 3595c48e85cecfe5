#include "ops/mamba.h"

#include <array>

#include "ops/recurrence.h"

namespace ferrule::ops {
namespace {

// Into z, [x | B | C] and dt.
std::array<Tensor, 3> split_projected(const Tensor& all, const MambaShape& shape) {
  return {all.col_range(0, shape.width()), all.col_range(shape.width(), shape.channels()),
          all.col_range(shape.width() + shape.channels(), shape.heads)};
}

std::array<Tensor, 3> split_xbc(const Tensor& xbc, const MambaShape& shape) {
  const int64_t keys = shape.groups * shape.state_dim;
  return {xbc.col_range(0, shape.width()), xbc.col_range(shape.width(), keys),
          xbc.col_range(shape.width() + keys, keys)};
}

// The forward calls over whole sequences, which the backward calls repeat.
struct Recorded {
  kernel::CausalConv conv;
  kernel::SelectiveScan scan;
  kernel::GatedGroupNorm norm;
};

void launch_backward(Context& context, const Recorded& forward, const MambaShape& shape, const MambaWeights& weights,
                     const Tensor& dy, const Tensor& dprojected) {
  const auto [dz, dxbc, ddt] = split_projected(dprojected, shape);
  const Tensor dout = context.temporary_like(forward.scan.out);
  context.launch(kernel::GatedGroupNormBackward{forward.norm, dy, dout, dz, weights.norm.grad});
  const Tensor dconvolved = context.temporary_like(forward.conv.y);
  const auto [dx, db, dc] = split_xbc(dconvolved, shape);
  context.launch(kernel::SelectiveScanBackward{forward.scan, dout, dx, db, dc, ddt, weights.a_log.grad,
                                               weights.dt_bias.grad, weights.skip.grad});
  context.launch(kernel::CausalConvBackward{forward.conv, dconvolved, dxbc, weights.conv.grad, weights.conv_bias.grad});
}

}  // namespace

Var mamba(Context& context, const Var& projected, const MambaShape& shape, const MambaWeights& weights,
          const Batch& batch, MambaStates states) {
  const DType dtype = projected.value.dtype;
  const int64_t tokens = batch.positions.cols;
  check_shape("the input of a Mamba mixer", projected.value, dtype, tokens, shape.projected());
  const auto [z, xbc, dt] = split_projected(projected.value, shape);
  const Tensor convolved = context.result(dtype, tokens, shape.channels());
  const Tensor out = context.result(dtype, tokens, shape.width());

  Recorded calls;
  calls.conv = convolve(context, {{}, xbc, weights.conv.value, convolved, weights.conv_bias.value}, batch, states.conv);
  for_each_group(batch, states.scan, shape.scan_state_size(), [&](int64_t first, const kernel::Recurrence& sequences) {
    const int64_t rows = sequences.positions.cols;
    const auto [x, b, c] = split_xbc(convolved.row_range(first, rows), shape);
    calls.scan = {sequences,
                  x,
                  b,
                  c,
                  dt.row_range(first, rows),
                  weights.a_log.value,
                  weights.dt_bias.value,
                  weights.skip.value,
                  shape.state_dim,
                  out.row_range(first, rows)};
    context.launch(calls.scan);
  });
  calls.norm = {out,
                z,
                weights.norm.value,
                shape.width() / shape.groups,
                weights.eps,
                context.result(dtype, tokens, shape.width())};
  context.launch(calls.norm);

  const bool trained = projected.needs_grad() || weights.conv.grad || weights.a_log.grad || weights.norm.grad;
  return context.output(calls.norm.y, trained, [&context, projected, shape, weights, calls](const Tensor& dy) {
    const Tensor dprojected = context.temporary_like(projected.value);
    launch_backward(context, calls, shape, weights, dy, dprojected);
    context.add_gradient(projected, dprojected);
  });
}

}  // namespace ferrule::ops
