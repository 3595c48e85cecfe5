#include "ops/head.h"

#include <algorithm>

#include "ops/shapes.h"
#include "ops/stack_scope.h"

namespace ferrule::ops {
namespace {

constexpr auto kHeadDropoutSite = static_cast<uint32_t>(random_key(0, "lm_head"));

}  // namespace

void target_log_probs(Context& context, const Var& hidden, const OutputHead& output, const HeadTargets& targets,
                      int64_t chunk_rows, const Tensor& log_probs, const Teacher* teacher) {
  const Weight& head = output.weight;
  const TableAdapter& adapter = output.adapter;
  const DType dtype = hidden.value.dtype;
  const int64_t vocab = head.rows();
  const int64_t width = head.cols();
  const int64_t count = targets.rows.cols;
  check_shape("the head's input", hidden.value, dtype, hidden.value.rows, width);
  check_shape("the list of log-probabilities", log_probs, DType::F32, 1, count);

  const Tensor dhidden = targets.weights && hidden.needs_grad() ? context.temporary_like(hidden.value) : Tensor{};
  if (dhidden) context.launch(kernel::Zero{dhidden});

  // Released before the backward pass, whose addresses must not depend on the number of targets.
  StackScope stack(context);
  const int64_t largest = std::min(count, chunk_rows);
  const Tensor picked_rows = stack.take(dtype, largest, width);
  // Tensor cores want rows that start on 16 bytes, whatever the vocabulary.
  const auto take_logits = [&] { return stack.take(dtype, largest, round_up<int64_t>(vocab, 64)).col_range(0, vocab); };
  const Tensor logit_rows = take_logits();
  const Tensor teacher_rows = teacher != nullptr ? take_logits() : Tensor{};
  const auto cool = [&](const Tensor& rows) {
    if (targets.temperature != 1)
      context.launch(kernel::Map{kernel::Map::Function::Product, rows, {}, rows, 1 / targets.temperature});
  };

  const AdaptedHead adapted(context, stack, adapter, dtype, dtype, largest);
  // Dropout is keyed by the token, so a LoRA that has it picks its input from a dropped copy of all hidden states.
  const bool drops = adapter.basis.value && adapter.dropout > 0 && context.dropout_keys;
  const Tensor lora_rows = drops ? stack.like(picked_rows) : picked_rows;
  const Tensor dropped = drops ? stack.like(hidden.value) : Tensor{};
  const Tensor ddropped = drops && dhidden ? stack.like(hidden.value) : Tensor{};
  const auto drop = [&](const Tensor& x, const Tensor& out) {
    context.launch(kernel::Dropout{x, context.dropout_keys, kHeadDropoutSite, adapter.dropout, out});
  };
  if (dropped) drop(hidden.value, dropped);
  if (ddropped) context.launch(kernel::Zero{ddropped});

  // Even chunks: each reads the whole head, so a short last one would cost as much as a full one.
  const int64_t step = std::min(largest, context.bucket(ceil_div(count, ceil_div(count, largest))));
  for (int64_t first = 0; first < count; first += step) {
    const int64_t length = std::min(step, count - first);
    const Tensor rows = targets.rows.col_range(first, length);
    const Tensor picked = picked_rows.row_range(0, length);
    const Tensor logits = logit_rows.row_range(0, length);
    context.launch(kernel::GatherRows{.table = hidden.value, .indices = rows, .out = picked});
    cool(picked);
    const Tensor lora_input = lora_rows.row_range(0, length);
    if (dropped) {
      context.launch(kernel::GatherRows{.table = dropped, .indices = rows, .out = lora_input});
      cool(lora_input);
    }
    multiply(context, picked, head, logits);
    adapted.forward(picked, lora_input, logits);
    // The temperature comes after the cap, but has already divided these logits.
    const kernel::TokenLogProbs call{logits, targets.ids.col_range(first, length),
                                     targets.weights ? targets.weights.col_range(first, length) : Tensor{},
                                     log_probs.col_range(first, length), output.soft_cap / targets.temperature};
    if (teacher != nullptr) {
      multiply(context, teacher->hidden.row_range(first, length), teacher->head.weight,
               teacher_rows.row_range(0, length));
      context.launch(
          kernel::DistilledScores{call, teacher_rows.row_range(0, length), teacher->rule, teacher->head.soft_cap});
    } else {
      context.launch(call);
    }
    if (targets.weights) adapted.backward(picked, lora_input, logits);
    if (targets.weights && head.grad) {
      context.launch(kernel::Matmul{.a = logits, .b = picked, .c = head.grad, .transpose_a = true, .accumulate = true});
    }
    if (dhidden) {
      multiply_back(context, logits, head, picked);
      adapted.add_rows_gradient(picked);
      if (!dropped) adapted.add_lora_gradient(picked);
      cool(picked);
      context.launch(kernel::ScatterAddRows{.x = picked, .indices = rows, .table = dhidden});
    }
    if (ddropped) {
      context.launch(kernel::Zero{lora_input});
      adapted.add_lora_gradient(lora_input);
      cool(lora_input);
      context.launch(kernel::ScatterAddRows{.x = lora_input, .indices = rows, .table = ddropped});
    }
  }
  if (ddropped) {
    drop(ddropped, ddropped);
    context.launch(kernel::Add{.a = dhidden, .b = ddropped, .out = dhidden});
  }
  if (dhidden) context.add_gradient(hidden, dhidden);
}

Tensor logits(Context& context, const Tensor& hidden, const OutputHead& output) {
  const Weight& head = output.weight;
  check_shape("the head's input", hidden, hidden.dtype, hidden.rows, head.cols());
  const Tensor out = context.lasting(DType::F32, hidden.rows, head.rows());
  multiply(context, hidden, head, out);
  StackScope stack(context);
  AdaptedHead(context, stack, output.adapter, hidden.dtype, out.dtype, hidden.rows).forward(hidden, hidden, out);
  if (output.soft_cap != 0) context.launch(kernel::Map{kernel::Map::Function::SoftCap, out, {}, out, output.soft_cap});
  return out;
}

}  // namespace ferrule::ops
