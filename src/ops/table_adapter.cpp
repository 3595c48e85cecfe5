#include "ops/table_adapter.h"

namespace ferrule::ops {
namespace {

using kernel::Map;
using kernel::Matmul;

// Calls visit(place, token, count) for each run of consecutive ids, which is one range of columns among the logits.
template <class Visit>
void for_each_run(std::span<const int32_t> tokens, Visit visit) {
  for (int64_t first = 0, end = 1; first < std::ssize(tokens); first = end++) {
    while (end < std::ssize(tokens) && tokens[end] == tokens[end - 1] + 1) ++end;
    visit(first, tokens[first], end - first);
  }
}

// Selects by arithmetic, so that the calls do not depend on the ids, and can be captured.
Var replace_rows(Context& context, const Var& embedded, const Tensor& ids, const TableAdapter& adapter) {
  const Tensor out = embedded.value;
  const int64_t count = std::ssize(adapter.tokens);
  const Tensor places = context.temporary(DType::F32, out.rows, 1);
  const Tensor not_before = context.temporary(out.dtype, out.rows, count);
  const Tensor one_hot = context.result(out.dtype, out.rows, count);
  const Tensor kept = context.result(DType::F32, out.rows, 1);
  context.launch(kernel::GatherRows{.table = adapter.places, .indices = ids, .out = places});
  context.launch(Map{Map::Function::AtLeast, places, adapter.numbers, not_before});
  context.launch(Map{Map::Function::AtLeast, adapter.numbers, places, one_hot});
  context.launch(Map{Map::Function::Product, one_hot, not_before, one_hot});
  context.launch(Map{.function = Map::Function::AtLeast, .a = places, .out = kept});
  context.launch(Map{.function = Map::Function::Sum, .a = kept, .out = kept, .alpha = -1});
  context.launch(Map{Map::Function::Product, out, kept, out});
  context.launch(Matmul{.a = one_hot, .b = adapter.rows.value, .c = out, .accumulate = true});

  const Tensor drows = adapter.rows.grad;
  return context.output(out, drows || embedded.needs_grad(), [=, &context](const Tensor& dout) {
    if (drows) context.launch(Matmul{.a = one_hot, .b = dout, .c = drows, .transpose_a = true, .accumulate = true});
    if (!embedded.needs_grad()) return;
    const Tensor dembedded = context.temporary_like(dout);
    context.launch(Map{Map::Function::Product, dout, kept, dembedded});
    context.add_gradient(embedded, dembedded);
  });
}

// The products with the basis, whichever way it lies: from hidden states to the rank, back, and its gradient.
Matmul into_rank(const TableAdapter& adapter, const Tensor& x, const Tensor& low, float alpha) {
  return {.a = x, .b = adapter.basis.value, .c = low, .transpose_b = !adapter.basis_is_transposed, .alpha = alpha};
}

Matmul add_from_rank(const TableAdapter& adapter, const Tensor& low, const Tensor& x, float alpha) {
  return {.a = low,
          .b = adapter.basis.value,
          .c = x,
          .transpose_b = adapter.basis_is_transposed,
          .accumulate = true,
          .alpha = alpha};
}

Matmul add_basis_gradient(const TableAdapter& adapter, const Tensor& low, const Tensor& x, float alpha) {
  const bool transposed = adapter.basis_is_transposed;
  return {.a = transposed ? x : low,
          .b = transposed ? low : x,
          .c = adapter.basis.grad,
          .transpose_a = true,
          .accumulate = true,
          .alpha = alpha};
}

Var add_low_rank(Context& context, const Var& embedded, const Tensor& ids, const TableAdapter& adapter) {
  const Tensor out = embedded.value;
  const Tensor low = context.result(out.dtype, out.rows, adapter.by_token.cols());
  context.launch(kernel::GatherRows{.table = adapter.by_token.value, .indices = ids, .out = low});
  context.launch(add_from_rank(adapter, low, out, adapter.scale));
  return context.output(out, adapter.basis.grad || embedded.needs_grad(), [=, &context](const Tensor& dout) {
    context.add_gradient(embedded, dout);
    if (!adapter.basis.grad) return;
    const Tensor dlow = context.temporary_like(low);
    context.launch(add_basis_gradient(adapter, low, dout, adapter.scale));
    context.launch(into_rank(adapter, dout, dlow, adapter.scale));
    context.launch(kernel::ScatterAddRows{.x = dlow, .indices = ids, .table = adapter.by_token.grad});
  });
}

}  // namespace

Var adapt_embedding(Context& context, const Var& embedded, const Tensor& ids, const TableAdapter& adapter) {
  const Var replaced = adapter.tokens.empty() ? embedded : replace_rows(context, embedded, ids, adapter);
  return adapter.basis.value ? add_low_rank(context, replaced, ids, adapter) : replaced;
}

AdaptedHead::AdaptedHead(Context& context, StackScope& stack, const TableAdapter& adapter, DType dtype,
                         DType logit_type, int64_t rows)
    : context_(context), adapter_(adapter) {
  if (!adapter.tokens.empty()) token_logits_ = stack.take(logit_type, rows, std::ssize(adapter.tokens));
  if (adapter.basis.value) low_ = stack.take(dtype, rows, adapter.by_token.cols());
}

void AdaptedHead::forward(const Tensor& x, const Tensor& lora_input, const Tensor& logits) const {
  if (token_logits_) {
    const Tensor own = token_logits_.row_range(0, x.rows);
    context_.launch(Matmul{.a = x, .b = adapter_.rows.value, .c = own, .transpose_b = true});
    for_each_run(adapter_.tokens, [&](int64_t place, int64_t token, int64_t count) {
      context_.launch(kernel::Copy{own.col_range(place, count), logits.col_range(token, count)});
    });
  }
  if (!low_) return;
  const Tensor low = low_.row_range(0, x.rows);
  context_.launch(into_rank(adapter_, lora_input, low, 1));
  context_.launch(Matmul{.a = low,
                         .b = adapter_.by_token.value,
                         .c = logits,
                         .transpose_b = true,
                         .accumulate = true,
                         .alpha = adapter_.scale});
}

void AdaptedHead::backward(const Tensor& x, const Tensor& lora_input, const Tensor& dlogits) const {
  if (low_) {
    const Tensor low = low_.row_range(0, x.rows);
    if (adapter_.by_token.grad) {
      context_.launch(Matmul{.a = dlogits,
                             .b = low,
                             .c = adapter_.by_token.grad,
                             .transpose_a = true,
                             .accumulate = true,
                             .alpha = adapter_.scale});
    }
    context_.launch(Matmul{.a = dlogits, .b = adapter_.by_token.value, .c = low, .alpha = adapter_.scale});
    if (adapter_.basis.grad) context_.launch(add_basis_gradient(adapter_, low, lora_input, 1));
  }
  if (!token_logits_) return;
  const Tensor own = token_logits_.row_range(0, x.rows);
  for_each_run(adapter_.tokens, [&](int64_t place, int64_t token, int64_t count) {
    context_.launch(kernel::Copy{dlogits.col_range(token, count), own.col_range(place, count)});
    context_.launch(kernel::Zero{dlogits.col_range(token, count)});
  });
  if (adapter_.rows.grad)
    context_.launch(Matmul{.a = own, .b = x, .c = adapter_.rows.grad, .transpose_a = true, .accumulate = true});
}

void AdaptedHead::add_rows_gradient(const Tensor& dx) const {
  if (token_logits_)
    context_.launch(
        Matmul{.a = token_logits_.row_range(0, dx.rows), .b = adapter_.rows.value, .c = dx, .accumulate = true});
}

void AdaptedHead::add_lora_gradient(const Tensor& dx) const {
  if (low_) context_.launch(add_from_rank(adapter_, low_.row_range(0, dx.rows), dx, 1));
}

}  // namespace ferrule::ops
