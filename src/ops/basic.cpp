#include "ops/basic.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ops/shapes.h"

namespace ferrule::ops {
namespace {

using Function = kernel::Map::Function;
using kernel::Map;

bool same_shape(const Tensor& a, const Tensor& b) { return a.rows == b.rows && a.cols == b.cols; }

Tensor result_for(Context& context, const Tensor& a, const Tensor& b) {
  Tensor shape{.rows = std::max(a.rows, b.rows), .cols = std::max(a.cols, b.cols)};
  for (const Tensor& operand : {a, b}) {
    if (!operand) continue;
    check_shape("an operand", operand, operand.dtype, operand.rows == 1 ? 1 : shape.rows,
                operand.cols == 1 ? 1 : shape.cols);
  }
  if (same_shape(a, shape) && (!same_shape(b, shape) || a.dtype == b.dtype)) shape.dtype = a.dtype;
  if (same_shape(b, shape) && !same_shape(a, shape)) shape.dtype = b.dtype;
  return context.result(shape.dtype, shape.rows, shape.cols);
}

Tensor zeros(Context& context, DType dtype, int64_t rows, int64_t cols) {
  const Tensor out = context.temporary(dtype, rows, cols);
  context.launch(kernel::Zero{out});
  return out;
}

// Runs the call into a temporary, for a value that only a backward step needs.
Tensor interim(Context& context, Map call) {
  call.out = context.temporary(DType::F32, std::max(call.a.rows, call.b.rows), std::max(call.a.cols, call.b.cols));
  context.launch(call);
  return call.out;
}

// Gives `x` the gradient that the call computes, summed along the axes that x was repeated on.
void send(Context& context, const Var& x, Map call) {
  if (!x.needs_grad()) return;
  if (same_shape(x.value, {.rows = std::max(call.a.rows, call.b.rows), .cols = std::max(call.a.cols, call.b.cols)})) {
    call.out = context.temporary_like(x.value);
    context.launch(call);
    return context.add_gradient(x, call.out);
  }
  Tensor sum = interim(context, call);
  if (sum.cols > x.value.cols) {
    const Tensor sums = context.temporary(DType::F32, sum.rows, 1);
    context.launch(kernel::SumColumns{std::exchange(sum, sums), sums});
  }
  if (sum.rows > x.value.rows) {
    const Tensor sums = zeros(context, DType::F32, 1, sum.cols);
    context.launch(kernel::SumRows{std::exchange(sum, sums), sums});
  }
  const Tensor gradient = context.temporary_like(x.value);
  context.launch(kernel::Copy{sum, gradient});
  context.add_gradient(x, gradient);
}

Map scaled(const Tensor& x, float factor) { return {.function = Function::Product, .a = x, .alpha = factor}; }

// `backward(context, out, dout)` sends the operands their gradients.
template <class Backward>
Term map(const Term& a, const Term& b, Map call, const Backward& backward) {
  Context& context = *a.context;
  call.a = a.var.value;
  call.b = b.var.value;
  call.out = result_for(context, call.a, call.b);
  context.launch(call);
  return {&context,
          context.output(call.out, a.var.needs_grad() || b.var.needs_grad(),
                         [&context, out = call.out, backward](const Tensor& dout) { backward(context, out, dout); })};
}

Term weighted_sum(const Term& a, float alpha, const Term& b, float beta) {
  return map(a, b, {.alpha = alpha, .beta = beta}, [=](Context& context, const Tensor&, const Tensor& dout) {
    for (const auto& [x, factor] : {std::pair{a.var, alpha}, {b.var, beta}}) {
      if (factor == 1 && same_shape(x.value, dout) && x.value.dtype == dout.dtype) {
        context.add_gradient(x, dout);
      } else {
        send(context, x, scaled(dout, factor));
      }
    }
  });
}

Term larger_of(const Term& a, const Term& b, float beta) {
  const auto backward = [=](Context& context, const Tensor&, const Tensor& dout) {
    const Tensor won =
        interim(context, {.function = Function::AtLeast, .a = a.var.value, .b = b.var.value, .beta = beta});
    send(context, a.var, {Function::Product, dout, won});
    if (b.var.needs_grad()) send(context, b.var, {Function::Product, dout, interim(context, {.a = won, .alpha = -1})});
  };
  return map(a, b, {.function = Function::Larger, .beta = beta}, backward);
}

// `of` cuts the part out of a tensor like x.
template <class Cut>
Term part(const Term& x, Cut of) {
  Context& context = *x.context;
  return {&context, context.output(of(x.var.value), x.var.needs_grad(), [&context, x, of](const Tensor& dout) {
            const Tensor dx = zeros(context, dout.dtype, x.rows(), x.cols());
            context.launch(kernel::Copy{dout, of(dx)});
            context.add_gradient(x.var, dx);
          })};
}

Term copied(const Term& x, DType dtype) {
  Context& context = *x.context;
  const Tensor out = context.result(dtype, x.rows(), x.cols());
  context.launch(kernel::Copy{x.var.value, out});
  return {&context, context.output(out, x.var.needs_grad(),
                                   [&context, x](const Tensor& dout) { send(context, x.var, scaled(dout, 1)); })};
}

// For a sum along one axis, whose gradient is repeated along it.
Term summed(const Term& x, const Tensor& sums) {
  Context& context = *x.context;
  return {&context, context.output(sums, x.var.needs_grad(), [&context, x](const Tensor& dout) {
            const Tensor dx = context.temporary_like(x.var.value);
            context.launch(Map{.function = Function::Product, .a = dout, .out = dx});
            context.add_gradient(x.var, dx);
          })};
}

}  // namespace

Term Term::row_range(int64_t first, int64_t count) const {
  return part(*this, [=](const Tensor& all) { return all.row_range(first, count); });
}

Term Term::col_range(int64_t first, int64_t count) const {
  return part(*this, [=](const Tensor& all) { return all.col_range(first, count); });
}

Term Term::reshaped(int64_t new_rows, int64_t new_cols) const {
  const Term x = var.value.contiguous() ? *this : copied(*this, var.value.dtype);
  return {context,
          context->output(x.var.value.reshaped(new_rows, new_cols), x.var.needs_grad(), [x](const Tensor& dout) {
            x.context->add_gradient(x.var, dout.reshaped(x.rows(), x.cols()));
          })};
}

Term Term::as(DType dtype) const { return dtype == var.value.dtype ? *this : copied(*this, dtype); }

Term parameter(Context& context, const Weight& weight) {
  return {&context,
          context.output(weight.value, static_cast<bool>(weight.grad), [&context, weight](const Tensor& dout) {
            context.launch(kernel::SumRows{dout, weight.grad});
          })};
}

Term operator+(const Term& a, const Term& b) { return weighted_sum(a, 1, b, 1); }
Term operator-(const Term& a, const Term& b) { return weighted_sum(a, 1, b, -1); }
Term& operator+=(Term& sum, const Term& term) { return sum = sum ? sum + term : term; }
Term affine(const Term& x, float factor, float offset) { return weighted_sum(x, factor, {}, offset); }

Term operator*(const Term& a, const Term& b) {
  return map(a, b, {Function::Product}, [=](Context& context, const Tensor&, const Tensor& dout) {
    send(context, a.var, {Function::Product, dout, b.var.value});
    send(context, b.var, {Function::Product, dout, a.var.value});
  });
}

Term operator/(const Term& a, const Term& b) {
  return map(a, b, {Function::Quotient}, [=](Context& context, const Tensor& out, const Tensor& dout) {
    send(context, a.var, {Function::Quotient, dout, b.var.value});
    if (!b.var.needs_grad()) return;
    send(context, b.var, {Function::Quotient, interim(context, {Function::Product, dout, out}), b.var.value, {}, -1});
  });
}

Term larger(const Term& a, const Term& b) { return larger_of(a, b, 1); }
Term larger(const Term& x, float floor) { return larger_of(x, {}, floor); }

Term at_least(const Term& x, float bound) {
  const Tensor out = x.context->result(DType::F32, x.rows(), x.cols());
  x.context->launch(Map{.function = Function::AtLeast, .a = x.var.value, .out = out, .beta = bound});
  return {x.context, {out}};
}

Term log(const Term& x) {
  return map(x, {}, {Function::Log}, [=](Context& context, const Tensor&, const Tensor& dout) {
    send(context, x.var, {Function::Quotient, dout, x.var.value});
  });
}

Term sigmoid(const Term& x) {
  return map(x, {}, {Function::Sigmoid}, [=](Context& context, const Tensor& out, const Tensor& dout) {
    const Tensor slope = interim(context, {Function::Product, out, interim(context, {.a = out, .alpha = -1})});
    send(context, x.var, {Function::Product, dout, slope});
  });
}

Term softmax(const Term& x) {
  Context& context = *x.context;
  check_shape("the input of a softmax", x.var.value, DType::F32, x.rows(), x.cols());
  const Tensor out = context.result(DType::F32, x.rows(), x.cols());
  context.launch(kernel::Softmax{x.var.value, out});
  return {&context, context.output(out, x.var.needs_grad(), [&context, x, out](const Tensor& dout) {
            const Tensor means = context.temporary(DType::F32, out.rows, 1);
            context.launch(kernel::SumColumns{interim(context, {Function::Product, dout, out}), means});
            send(context, x.var, {Function::Product, out, interim(context, {.a = dout, .b = means, .beta = -1})});
          })};
}

Term sum_columns(const Term& x) {
  const Tensor sums = x.context->result(DType::F32, x.rows(), 1);
  x.context->launch(kernel::SumColumns{x.var.value, sums});
  return summed(x, sums);
}

Term sum_rows(const Term& x) {
  const Tensor sums = x.context->result(DType::F32, 1, x.cols());
  x.context->launch(kernel::Zero{sums});
  x.context->launch(kernel::SumRows{x.var.value, sums});
  return summed(x, sums);
}

Term total(const Term& x) {
  // As one row, so that the sum has a fixed order on every device.
  return sum_columns((x.cols() > 1 ? sum_columns(x) : x).reshaped(1, x.rows()));
}

Term sum_rows_by(const Term& x, const Tensor& indices, int64_t rows) {
  Context& context = *x.context;
  check_shape("the rows to sum", x.var.value, DType::F32, indices.cols, x.cols());
  const Tensor sums = context.result(DType::F32, rows, x.cols());
  context.launch(kernel::Zero{sums});
  context.launch(kernel::ScatterAddRows{x.var.value, indices, sums});
  return {&context, context.output(sums, x.var.needs_grad(), [&context, x, indices](const Tensor& dout) {
            const Tensor dx = context.temporary_like(x.var.value);
            context.launch(kernel::GatherRows{.table = dout, .indices = indices, .out = dx});
            context.add_gradient(x.var, dx);
          })};
}

Term join_columns(std::initializer_list<Term> parts) {
  const Term& front = *parts.begin();
  Context& context = *front.context;
  int64_t width = 0;
  for (const Term& own : parts) width += own.cols();
  const Tensor out = context.result(front.var.value.dtype, front.rows(), width);
  int64_t first = 0;
  for (const Term& own : parts) {
    check_shape("a part to join", own.var.value, out.dtype, out.rows, own.cols());
    context.launch(kernel::Copy{own.var.value, out.col_range(first, own.cols())});
    first += own.cols();
  }
  const bool trained = std::ranges::any_of(parts, [](const Term& own) { return own.var.needs_grad(); });
  return {&context, context.output(out, trained, [&context, all = std::vector(parts)](const Tensor& dout) {
            int64_t start = 0;
            for (const Term& own : all) {
              send(context, own.var, scaled(dout.col_range(start, own.cols()), 1));
              start += own.cols();
            }
          })};
}

Term marks(Context& context, const Tensor& columns, int64_t width) {
  const Tensor out = context.result(DType::F32, columns.rows, width);
  context.launch(kernel::MarkColumns{columns, out});
  return {&context, {out}};
}

void feed(Context& context, const Var& x, const Tap& tap) {
  if (!tap.value) return;
  check_shape("a tapped value", x.value, x.value.dtype, tap.value.rows, tap.value.cols);
  context.launch(kernel::Copy{x.value, tap.value});
  const Var fed = context.output(tap.value, x.needs_grad(),
                                 [&context, x](const Tensor& gradient) { send(context, x, scaled(gradient, 1)); });
  if (fed.needs_grad()) *fed.grad = tap.gradient;
}

Term drain(Context& context, const Tap& tap) {
  if (tap.gradient) context.launch(kernel::Zero{tap.gradient});
  return {&context, context.output(tap.value, static_cast<bool>(tap.gradient), [&context, tap](const Tensor& dout) {
            context.launch(kernel::Copy{dout, tap.gradient});
          })};
}

}  // namespace ferrule::ops
