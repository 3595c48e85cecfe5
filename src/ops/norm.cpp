#include "ops/norm.h"

#include "ops/shapes.h"

namespace ferrule::ops {

Normed add_rms_norm(Context& context, const Var& x, const Var& update, const Weight& weight, float eps,
                    float weight_offset) {
  const Tensor& in = x.value;
  check_shape("a norm's weight", weight.value, in.dtype, 1, in.cols);
  if (update.value) check_shape("a residual update", update.value, in.dtype, in.rows, in.cols);
  const Tensor added = update.value ? context.result(in.dtype, in.rows, in.cols) : Tensor{};
  const Tensor y = context.result(in.dtype, in.rows, in.cols);
  context.launch(kernel::AddRmsNorm{in, update.value, weight.value, eps, added, y, weight_offset});

  const bool trained_inputs = x.needs_grad() || update.needs_grad();
  const Var sum = context.tracked(added ? added : in, trained_inputs);
  const auto backward = [&context, x, update, sum, weight, eps, weight_offset](const Tensor& dy) {
    const Tensor dx = context.temporary_like(dy);
    const Tensor dsum = sum.needs_grad() ? *sum.grad : Tensor{};
    context.launch(kernel::AddRmsNormBackward{sum.value, weight.value, eps, dy, dsum, dx, weight.grad, weight_offset});
    context.add_gradient(x, dx);
    context.add_gradient(update, dx);
  };
  return {sum, context.output(y, trained_inputs || weight.grad, backward)};
}

Var add_normed(Context& context, const Var& x, const Var& update, const Weight& weight, float eps, float weight_offset,
               const Tensor& scale) {
  const Tensor& in = x.value;
  check_shape("a norm's weight", weight.value, in.dtype, 1, in.cols);
  check_shape("a residual update", update.value, in.dtype, in.rows, in.cols);
  if (scale) check_shape("a layer's scale", scale, DType::F32, 1, 1);
  const Tensor out = context.result(in.dtype, in.rows, in.cols);
  context.launch(kernel::AddNormed{in, update.value, weight.value, eps, weight_offset, scale, out});
  return context.output(out, x.needs_grad() || update.needs_grad() || weight.grad, [=, &context](const Tensor& dout) {
    const Tensor dsum = scale ? context.temporary_like(dout) : dout;
    if (scale) context.launch(kernel::Map{kernel::Map::Function::Product, dout, scale, dsum});
    const Tensor dupdate = context.temporary_like(dout);
    context.launch(
        kernel::AddRmsNormBackward{update.value, weight.value, eps, dsum, {}, dupdate, weight.grad, weight_offset});
    context.add_gradient(x, dsum);
    context.add_gradient(update, dupdate);
  });
}

}  // namespace ferrule::ops
