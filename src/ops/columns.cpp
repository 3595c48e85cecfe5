#include "ops/columns.h"

#include "ops/shapes.h"

namespace ferrule::ops {

Var pack_columns(Context& context, const Var& x, const kernel::PackColumns::Runs& runs) {
  int64_t cols = 0;
  for (const kernel::PackColumns::Run& run : runs) cols += run.count * run.width;
  check_shape("the columns to reorder", x.value, x.value.dtype, x.value.rows, cols);
  const Tensor packed = context.result(x.value.dtype, x.value.rows, cols);
  context.launch(kernel::PackColumns{x.value, runs, packed});
  return context.output(packed, x.needs_grad(), [&context, x, runs](const Tensor& dpacked) {
    const Tensor dx = context.temporary_like(dpacked);
    context.launch(kernel::PackColumns{dx, runs, dpacked, true});
    context.add_gradient(x, dx);
  });
}

std::pair<Var, Var> split_columns(Context& context, const Var& x, int64_t count) {
  const Var rest = context.tracked(x.value.col_range(count, x.value.cols - count), x.needs_grad());
  const auto backward = [&context, x, rest](const Tensor& dfirst) {
    const Tensor dx = context.temporary_like(x.value);
    context.launch(kernel::Copy{dfirst, dx.col_range(0, dfirst.cols)});
    context.launch(kernel::Copy{*rest.grad, dx.col_range(dfirst.cols, rest.value.cols)});
    context.add_gradient(x, dx);
  };
  return {context.output(x.value.col_range(0, count), x.needs_grad(), backward), rest};
}

}  // namespace ferrule::ops
