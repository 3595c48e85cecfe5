#include "ops/activation.h"

#include "ops/shapes.h"

namespace ferrule::ops {

Var swiglu(Context& context, const Var& gate_up) {
  const Tensor& in = gate_up.value;
  const Tensor out = context.result(in.dtype, in.rows, in.cols / 2);
  check_shape("the input of SwiGLU", in, in.dtype, in.rows, 2 * out.cols);
  context.launch(kernel::SwiGlu{in, out});
  return context.output(out, gate_up.needs_grad(), [&context, gate_up](const Tensor& dout) {
    const Tensor din = context.temporary_like(gate_up.value);
    context.launch(kernel::SwiGluBackward{gate_up.value, dout, din});
    context.add_gradient(gate_up, din);
  });
}

}  // namespace ferrule::ops
