#include "ops/activation.h"

#include "ops/shapes.h"

namespace ferrule::ops {

Var activate(Context& context, const Var& gate_up, const kernel::Activation& activation) {
  const Tensor& in = gate_up.value;
  const Tensor out = context.result(in.dtype, in.rows, in.cols / activation.parts());
  check_shape("the input of an activation", in, in.dtype, in.rows, activation.parts() * out.cols);
  context.launch(kernel::Activate{in, out, activation});
  return context.output(out, gate_up.needs_grad(), [&context, gate_up, activation](const Tensor& dout) {
    const Tensor din = context.temporary_like(gate_up.value);
    context.launch(kernel::ActivateBackward{gate_up.value, dout, din, activation});
    context.add_gradient(gate_up, din);
  });
}

Var sigmoid_gate(Context& context, const Var& x, const Var& gate) {
  using Function = kernel::Map::Function;
  const Tensor out = context.result(x.value.dtype, x.value.rows, x.value.cols);
  context.launch(kernel::Map{Function::Gated, x.value, gate.value, out});
  return context.output(out, x.needs_grad() || gate.needs_grad(), [&context, x, gate, out](const Tensor& dout) {
    const Tensor dx = context.temporary_like(out);
    context.launch(kernel::Map{Function::Gated, dout, gate.value, dx});
    context.add_gradient(x, dx);

    // The gate's gradient is dout * out * (1 - sigmoid(gate)), summed over the columns that share the gate.
    Tensor product = context.temporary_like(out);
    context.launch(kernel::Map{Function::Product, dout, out, product});
    if (gate.value.cols < out.cols) {
      const kernel::SumColumns sum{product, context.temporary(DType::F32, out.rows, 1)};
      context.launch(sum);
      product = sum.sums;
    }
    const Tensor dgate = context.temporary_like(gate.value);
    context.launch(kernel::Map{.function = Function::Gated, .a = product, .b = gate.value, .out = dgate, .beta = -1});
    context.add_gradient(gate, dgate);
  });
}

}  // namespace ferrule::ops
