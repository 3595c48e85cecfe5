#include "ops/delta_net.h"

#include <array>

#include "ops/recurrence.h"

namespace ferrule::ops {
namespace {

std::array<Tensor, 3> split_qkv(const Tensor& qkv, const DeltaNetShape& shape) {
  const int64_t keys = shape.key_width();
  return {qkv.col_range(0, keys), qkv.col_range(keys, keys), qkv.col_range(2 * keys, shape.value_width())};
}

// The forward calls over whole sequences, which the backward calls repeat.
struct Recorded {
  kernel::CausalConv conv;
  kernel::GatedDelta delta;
  kernel::GatedRmsNorm norm;
};

void launch_backward(Context& context, const Recorded& forward, const DeltaNetShape& shape,
                     const DeltaNetWeights& weights, const Tensor& dy, const Tensor& dqkvz, const Tensor& dba) {
  const Tensor dout = context.temporary_like(forward.delta.out);
  context.launch(kernel::GatedRmsNormBackward{
      forward.norm, dy, dout, dqkvz.col_range(shape.channels(), shape.value_width()), weights.norm.grad});
  const Tensor dconvolved = context.temporary_like(forward.conv.y);
  const auto [dq, dk, dv] = split_qkv(dconvolved, shape);
  context.launch(kernel::GatedDeltaBackward{forward.delta, dout, dq, dk, dv, dba.col_range(0, shape.value_heads),
                                            dba.col_range(shape.value_heads, shape.value_heads), weights.a_log.grad,
                                            weights.dt_bias.grad});
  context.launch(
      kernel::CausalConvBackward{forward.conv, dconvolved, dqkvz.col_range(0, shape.channels()), weights.conv.grad});
}

}  // namespace

Var gated_delta_net(Context& context, const Var& qkvz, const Var& ba, const DeltaNetShape& shape,
                    const DeltaNetWeights& weights, const Batch& batch, DeltaNetStates states) {
  const DType dtype = qkvz.value.dtype;
  const int64_t tokens = batch.positions.cols;
  const int64_t heads = shape.value_heads;
  check_shape("the input of a DeltaNet", qkvz.value, dtype, tokens, shape.channels() + shape.value_width());
  check_shape("the gates of a DeltaNet", ba.value, dtype, tokens, 2 * heads);
  const Tensor convolved = context.result(dtype, tokens, shape.channels());
  const Tensor out = context.result(dtype, tokens, shape.value_width());

  Recorded calls;
  calls.conv = convolve(context, {{}, qkvz.value.col_range(0, shape.channels()), weights.conv.value, convolved}, batch,
                        states.conv);
  for_each_group(batch, states.delta, shape.delta_state_size(),
                 [&](int64_t first, const kernel::Recurrence& sequences) {
                   const int64_t rows = sequences.positions.cols;
                   const auto [q, k, v] = split_qkv(convolved.row_range(first, rows), shape);
                   const Tensor gates = ba.value.row_range(first, rows);
                   calls.delta = {sequences,
                                  q,
                                  k,
                                  v,
                                  gates.col_range(0, heads),
                                  gates.col_range(heads, heads),
                                  weights.a_log.value,
                                  weights.dt_bias.value,
                                  shape.key_dim,
                                  out.row_range(first, rows)};
                   context.launch(calls.delta);
                 });
  calls.norm = {out, qkvz.value.col_range(shape.channels(), shape.value_width()), weights.norm.value, weights.eps,
                context.result(dtype, tokens, shape.value_width())};
  context.launch(calls.norm);

  const bool trained =
      qkvz.needs_grad() || ba.needs_grad() || weights.conv.grad || weights.a_log.grad || weights.norm.grad;
  return context.output(calls.norm.y, trained, [&context, qkvz, ba, shape, weights, calls](const Tensor& dy) {
    const Tensor dqkvz = context.temporary_like(qkvz.value);
    const Tensor dba = context.temporary_like(ba.value);
    launch_backward(context, calls, shape, weights, dy, dqkvz, dba);
    context.add_gradient(qkvz, dqkvz);
    context.add_gradient(ba, dba);
  });
}

}  // namespace ferrule::ops
