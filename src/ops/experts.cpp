#include "ops/experts.h"

#include <algorithm>

#include "ops/expert_store.h"
#include "ops/shapes.h"

namespace ferrule::ops {
namespace {

enum Index : uint8_t { kGate, kUp, kDown };

// Where a projection reads and writes; or, going back, where the gradients of those are.
struct Sides {
  Tensor in;
  Tensor in_rows;
  Tensor out;
};

Sides sides_of(const ExpertPass& pass, Index index) {
  if (index == kDown) return {pass.gated, {}, pass.out};
  const int64_t inner = pass.gated.cols;
  return {pass.x, pass.tokens, pass.gate_up.col_range(index == kUp ? pass.gate_up.cols - inner : 0, inner)};
}

kernel::GroupedMatmul product(const ExpertPass& pass, const Sides& sides, const WeightMatrix& matrix) {
  return {.a = sides.in,
          .a_rows = sides.in_rows,
          .offsets = pass.offsets,
          .b = matrix,
          .expert_rows = sides.out.cols,
          .c = sides.out,
          .transpose_b = true};
}

kernel::GroupedMatmul product_back(const ExpertPass& pass, const Tensor& dout, const WeightMatrix& matrix,
                                   const Tensor& din, bool accumulate) {
  return {
      .a = dout, .offsets = pass.offsets, .b = matrix, .expert_rows = dout.cols, .c = din, .accumulate = accumulate};
}

class ExpertLayer {
 public:
  ExpertLayer(Context& context, const ExpertWeights& weights, const ExpertPass& pass)
      : context_(&context), projections_{weights.gate, weights.up, weights.down}, store_(weights.store), pass_(pass) {
    for (const Index index : {kGate, kUp, kDown}) {
      if (const Tensor& bias = projections_[index].bias.value)
        pass_.biases[index] = bias.reshaped(pass.offsets.cols - 1, sides_of(pass, index).out.cols);
    }
  }

  bool trained() const {
    return std::ranges::any_of(projections_,
                               [](const auto& own) { return own.weight.grad || own.bias.grad || own.lora_a.grad; });
  }

  // Adapters go before or after the waves, so that each expert has to be fetched only once.
  void forward() {
    const bool plain = !adapted(kGate) && !adapted(kUp) && !adapted(kDown) && !context_->computes_gradients();
    if (store_ != nullptr && plain) return store_->run(pass_);
    add_adapter(kGate, false);
    add_adapter(kUp, false);
    for_each_wave([&](const ExpertWave& wave) { run_wave(*context_, pass_, wave, {adapted(kGate), adapted(kUp)}); });
    add_adapter(kDown, true);
  }

  // From the gradient of pass.out to that of each sorted row's input, if that is wanted.
  Tensor backward(const Tensor& dout, bool to_input) const {
    ExpertPass back = pass_;
    back.out = dout;
    back.gated = context_->temporary_like(pass_.gated);
    back.gate_up = context_->temporary_like(pass_.gate_up);
    back.x = to_input ? context_->temporary_like(dout) : Tensor{};
    weight_gradients(kDown, back, false);
    for_each_wave([&](const ExpertWave& wave) {
      const auto multiply = [&](Index index, bool accumulate) {
        const Sides sides = sides_of(back, index);
        kernel::GroupedMatmul call = product_back(pass_, sides.out, wave.matrices[index], sides.in, accumulate);
        call.slots = wave.slots;
        if (sides.in) context_->launch(call);
      };
      const auto own = [&](const Tensor& all) { return all.row_range(wave.first_row, wave.rows); };
      multiply(kDown, adapted(kDown));
      context_->launch(
          kernel::ActivateBackward{own(pass_.gate_up), own(back.gated), own(back.gate_up), pass_.activation});
      if (has_gate()) multiply(kGate, false);
      multiply(kUp, has_gate());
    });
    if (has_gate()) weight_gradients(kGate, back, true);
    weight_gradients(kUp, back, true);
    return back.x;
  }

 private:
  bool has_gate() const { return pass_.activation.is_gated(); }
  bool adapted(Index index) const { return static_cast<bool>(projections_[index].lora_a.value); }

  void for_each_wave(const ExpertStore::Visit& visit) const {
    if (store_ != nullptr) return store_->for_each_wave(pass_, visit);
    const auto whole = [&](Index index) { return whole_matrix(*context_, projections_[index].weight); };
    visit({.matrices = {has_gate() ? whole(kGate) : WeightMatrix{}, whole(kUp), whole(kDown)}, .rows = pass_.out.rows});
  }

  void add_adapter(Index index, bool accumulate) {
    if (!adapted(index)) return;
    const ExpertProjection& own = projections_[index];
    const Sides sides = sides_of(pass_, index);
    low_[index] = context_->result(pass_.x.dtype, pass_.out.rows, own.lora_b.value.cols);
    context_->launch(product(pass_, {sides.in, sides.in_rows, low_[index]}, unquantized(own.lora_a.value)));
    kernel::GroupedMatmul raise = product(pass_, {low_[index], {}, sides.out}, unquantized(own.lora_b.value));
    raise.alpha = own.lora_scale;
    raise.accumulate = accumulate;
    context_->launch(raise);
  }

  // One for each sorted row: the input that a bias is the weight of.
  Tensor ones() const {
    const Tensor column = context_->temporary(pass_.x.dtype, pass_.out.rows, 1);
    context_->launch(kernel::Zero{column});
    context_->launch(kernel::Map{.function = kernel::Map::Function::Sum, .a = column, .out = column});
    return column;
  }

  // Also gives the adapter's share of the input's gradient.
  void weight_gradients(Index index, const ExpertPass& back, bool accumulate) const {
    const ExpertProjection& own = projections_[index];
    const Sides values = sides_of(pass_, index);
    const Sides gradients = sides_of(back, index);
    const auto add_outer = [&](const Tensor& dy, const Tensor& x, const Tensor& rows, const Tensor& dw, float alpha) {
      if (dw) context_->launch(kernel::GroupedOuterProduct{dy, x, rows, pass_.offsets, dw, alpha});
    };
    add_outer(gradients.out, values.in, values.in_rows, own.weight.grad, 1);
    if (own.bias.grad) add_outer(gradients.out, ones(), {}, own.bias.grad.reshaped(own.bias.grad.count(), 1), 1);
    if (!adapted(index)) return;
    const Tensor dlow = context_->temporary_like(low_[index]);
    kernel::GroupedMatmul lower = product_back(pass_, gradients.out, unquantized(own.lora_b.value), dlow, false);
    lower.alpha = own.lora_scale;
    context_->launch(lower);
    add_outer(gradients.out, low_[index], {}, own.lora_b.grad, own.lora_scale);
    add_outer(dlow, values.in, values.in_rows, own.lora_a.grad, 1);
    if (gradients.in)
      context_->launch(product_back(pass_, dlow, unquantized(own.lora_a.value), gradients.in, accumulate));
  }

  Context* context_;
  std::array<ExpertProjection, 3> projections_;
  ExpertStore* store_;
  ExpertPass pass_;
  std::array<Tensor, 3> low_;
};

}  // namespace

void run_wave(Context& context, const ExpertPass& pass, const ExpertWave& wave, std::array<bool, 2> adds_to) {
  const auto multiply = [&](Index index, bool accumulate) {
    kernel::GroupedMatmul call = product(pass, sides_of(pass, index), wave.matrices[index]);
    call.slots = wave.slots;
    call.accumulate = accumulate;
    call.bias = pass.biases[index];
    call.may_quantize_a = call.b.format.quantized() && pass.x.dtype != DType::F32 && context.may_quantize_activations();
    context.launch(call);
  };
  if (pass.activation.is_gated()) multiply(kGate, adds_to[kGate]);
  multiply(kUp, adds_to[kUp]);
  context.launch(kernel::Activate{pass.gate_up.row_range(wave.first_row, wave.rows),
                                  pass.gated.row_range(wave.first_row, wave.rows), pass.activation});
  multiply(kDown, false);
}

Routed route(Context& context, const Var& logits, const Tensor& bias, const RoutingRule& rule) {
  const int64_t tokens = logits.value.rows;
  check_shape("a router's logits", logits.value, DType::F32, tokens, logits.value.cols);
  if (bias) check_shape("the bias of the experts' choice", bias, DType::F32, 1, logits.value.cols);
  const kernel::Route call{logits.value,
                           bias,
                           rule.sigmoid,
                           rule.groups,
                           rule.kept_groups,
                           rule.normalize,
                           rule.scale,
                           context.result(DType::I32, tokens, rule.chosen),
                           context.result(DType::F32, tokens, rule.chosen)};
  context.launch(call);
  const auto backward = [&context, logits, call](const Tensor& dweights) {
    const Tensor dlogits = context.temporary_like(call.logits);
    context.launch(kernel::RouteBackward{call, dweights, dlogits});
    context.add_gradient(logits, dlogits);
  };
  return {logits.value.cols, call.experts, context.output(call.weights, logits.needs_grad(), backward)};
}

Var apply_experts(Context& context, const Var& x, const Routed& routed, const ExpertWeights& weights,
                  const Var& shared) {
  const int64_t tokens = x.value.rows;
  const int64_t chosen = routed.experts.cols;
  check_shape("the input of the experts", x.value, x.value.dtype, routed.experts.rows, weights.up.weight.cols());
  const auto result = [&](DType dtype, int64_t rows, int64_t cols) { return context.result(dtype, rows, cols); };

  ExpertPass pass =
      ExpertPass::lay_out(x.value, routed.count, chosen, weights.down.weight.cols(), weights.activation, result);
  pass.stand_in = shared.value;
  const Tensor places = result(DType::I32, tokens, chosen);
  context.launch(kernel::SortChoices{routed.experts, pass.offsets, pass.tokens, places});
  ExpertLayer layer(context, weights, pass);
  layer.forward();
  const Tensor out = result(x.value.dtype, tokens, x.value.cols);
  context.launch(kernel::CombineChoices{pass.out, places, routed.weights.value, shared.value, out});

  const bool through_experts = x.needs_grad() || layer.trained();
  const auto backward = [=, &context](const Tensor& dout) {
    const Tensor dsorted = context.temporary_like(pass.out);
    const Tensor dweights = context.temporary_like(routed.weights.value);
    context.launch(kernel::CombineChoicesBackward{pass.out, places, routed.weights.value, dout, dsorted, dweights});
    context.add_gradient(shared, dout);
    context.add_gradient(routed.weights, dweights);
    if (const Tensor drows = through_experts ? layer.backward(dsorted, x.needs_grad()) : Tensor{}) {
      const Tensor dx = context.temporary_like(x.value);
      context.launch(kernel::CombineChoices{.sorted = drows, .places = places, .out = dx});
      context.add_gradient(x, dx);
    }
  };
  return context.output(out, through_experts || routed.weights.needs_grad() || shared.needs_grad(), backward);
}

}  // namespace ferrule::ops
