#include "ops/short_conv.h"

#include <array>

#include "ops/recurrence.h"

namespace ferrule::ops {
namespace {

std::array<Tensor, 3> thirds(const Tensor& all) {
  const int64_t width = all.cols / 3;
  return {all.col_range(0, width), all.col_range(width, width), all.col_range(2 * width, width)};
}

Tensor multiply(Context& context, const Tensor& a, const Tensor& b, const Tensor& out) {
  context.launch(kernel::Map{kernel::Map::Function::Product, a, b, out});
  return out;
}

}  // namespace

Var gated_short_conv(Context& context, const Var& projected, const Weight& filter, const Weight& bias,
                     const Batch& batch, size_t state) {
  const DType dtype = projected.value.dtype;
  const int64_t tokens = batch.positions.cols;
  const auto [b, c, u] = thirds(projected.value);
  check_shape("the input of a short convolution", projected.value, dtype, tokens, 3 * u.cols);
  const auto result = [&] { return context.result(dtype, tokens, u.cols); };
  const Tensor gated = multiply(context, b, u, result());
  const Tensor convolved = result();
  const kernel::CausalConv conv =
      convolve(context, {{}, gated, filter.value, convolved, bias.value, /*silu=*/false}, batch, state);
  const Tensor y = multiply(context, convolved, c, result());

  const bool trained = projected.needs_grad() || filter.grad;
  return context.output(y, trained, [&context, projected, filter, bias, conv](const Tensor& dy) {
    const auto [before, after, input] = thirds(projected.value);
    const Tensor dprojected = context.temporary_like(projected.value);
    const auto [dbefore, dafter, dinput] = thirds(dprojected);
    multiply(context, dy, conv.y, dafter);
    const Tensor dconvolved = multiply(context, dy, after, context.temporary_like(dy));
    const Tensor dgated = context.temporary_like(dy);
    context.launch(kernel::CausalConvBackward{conv, dconvolved, dgated, filter.grad, bias.grad});
    multiply(context, dgated, input, dbefore);
    multiply(context, dgated, before, dinput);
    context.add_gradient(projected, dprojected);
  });
}

}  // namespace ferrule::ops
