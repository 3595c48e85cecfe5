#include "nn/sandwich_layer.h"

#include <cmath>
#include <numbers>
#include <utility>

#include "core/rounding.h"
#include "nn/decoder.h"
#include "ops/activation.h"
#include "ops/basic.h"

namespace ferrule {
namespace {

using ops::Term;
using Role = Parameter::Role;

constexpr LinearTraits::Kind kMinor = LinearTraits::Kind::Minor;

float root_of(int64_t size) { return static_cast<float>(std::sqrt(static_cast<double>(size))); }

const Parameter* declare_factors(Model& model, const std::string& name, int64_t count) {
  return model.declare({.role = Role::Bias, .slices = {{name, count}}, .initial = 1, .float32 = true});
}

size_t declare_inputs(Decoder& model, int64_t width, Decoder::Use use) {
  return model.declare_carried("per-layer inputs", static_cast<int64_t>(model.layer_count()) * width, use);
}

class PerLayerInputs final : public LayerInputs {
 public:
  PerLayerInputs(Decoder& model, int64_t rows, int64_t width, const NormSettings& norm)
      : width_(width),
        // The projection is divided by sqrt(hidden_size) before its norm, which is the same as a larger epsilon.
        eps_(static_cast<float>(norm.eps * static_cast<double>(model.hidden_size()))),
        slot_(declare_inputs(model, width, Decoder::Use::Writes)) {
    const int64_t all = static_cast<int64_t>(model.layer_count()) * width;
    table_ = model.declare(
        {.role = Role::Embedding, .slices = {{"model.embed_tokens_per_layer.weight", rows}}, .width = all});
    projection_ =
        model.declare_linear({{"model.per_layer_model_projection", all}}, model.hidden_size(), {.kind = kMinor});
    norm_ = model.declare_norm("model.per_layer_projection_norm", width);
  }

  void operator()(Context& context, const Batch& batch, Bundle& state) const override {
    const Term projected{&context, (*projection_)(context, state[kResidual])};
    const DType dtype = projected.var.value.dtype;
    const Term by_layer = projected.reshaped(projected.rows() * projected.cols() / width_, width_);
    const Term normed{&context, ops::add_rms_norm(context, by_layer.var, {}, norm_->weight, eps_).normed};
    const Term rows{&context, ops::embedding(context, batch.ids, table_->weight, dtype)};
    const Term sum = normed.reshaped(rows.rows(), rows.cols()) + rounded_to(dtype, root_of(width_)) * rows;
    state[slot_] = context.make_lasting((std::numbers::sqrt2_v<float> / 2 * sum).var);
  }

 private:
  int64_t width_;
  float eps_;
  size_t slot_;
  const Parameter *table_, *norm_;
  const Linear* projection_;
};

// The branch in which a layer takes its share of those.
class InputBranch {
 public:
  InputBranch(Decoder& model, size_t layer, const SandwichSettings& settings)
      : width_(settings.input_width),
        first_(static_cast<int64_t>(layer) * width_),
        activation_(settings.input_activation),
        slot_(declare_inputs(model, width_, Decoder::Use::Reads)),
        gate_(model.declare_linear({{layer_prefix(layer) + "per_layer_input_gate", width_}}, model.hidden_size(),
                                   {.kind = kMinor})),
        output_(model.declare_linear({{layer_prefix(layer) + "per_layer_projection", model.hidden_size()}}, width_,
                                     {.kind = kMinor})),
        norm_(model, layer_prefix(layer) + "post_per_layer_input_norm", settings.norm) {}

  Var add_to(Context& context, const Var& x, const Bundle& state, const Tensor& scale) const {
    const Term gate_up = ops::join_columns(
        {{&context, (*gate_)(context, x)}, {&context, context.lasting_columns(state[slot_], first_, width_)}});
    return norm_.add_to(context, x, (*output_)(context, ops::activate(context, gate_up.var, activation_)), scale);
  }

 private:
  int64_t width_, first_;
  kernel::Activation activation_;
  size_t slot_;
  const Linear *gate_, *output_;
  RmsNorm norm_;
};

// The router has a norm of its own, and a learned factor on each expert's weight.
class ExpertBranch {
 public:
  ExpertBranch(Decoder& model, size_t layer, const MixtureSettings& settings, const NormSettings& norm)
      : eps_(static_cast<float>(norm.eps)),
        after_mlp_(model, layer_prefix(layer) + "post_feedforward_layernorm_1", norm),
        before_(model, layer_prefix(layer) + "pre_feedforward_layernorm_2", norm),
        after_(model, layer_prefix(layer) + "post_feedforward_layernorm_2", norm),
        router_norm_(model.declare(
            {.role = Role::Norm, .slices = {{layer_prefix(layer) + "router.scale", model.hidden_size()}}})),
        factors_(declare_factors(model, layer_prefix(layer) + "router.per_expert_scale", settings.experts)),
        router_(model, layer, settings),
        experts_(declare_experts(model, layer, settings)) {}

  // `x` is the residual stream, and `mlp` the MLP's output.
  Var operator()(Context& context, const Var& x, const Var& mlp) const {
    const Var normed = ops::add_rms_norm(context, x, {}, router_norm_->weight, eps_).normed;
    const Var logits = router_.logits(context, ops::scaled(context, normed, 1 / root_of(x.value.cols)));
    ops::Routed routed = router_.route(context, logits);
    routed.weights = (Term{&context, routed.weights} * factors_of(context, routed.experts)).var;
    const Var mixed = ops::apply_experts(context, before_(context, x, {}).normed, routed, experts_->weights(), {});
    return after_.add_to(context, after_mlp_(context, mlp, {}).normed, mixed);
  }

 private:
  Term factors_of(Context& context, const Tensor& chosen) const {
    const auto column = [](const Tensor& row) { return row ? row.reshaped(row.cols, 1) : Tensor{}; };
    const Weight table{column(factors_->weight.value), column(factors_->weight.grad)};
    const Var picked = ops::embedding(context, chosen.reshaped(1, chosen.rows * chosen.cols), table, DType::F32);
    return Term{&context, picked}.reshaped(chosen.rows, chosen.cols);
  }

  float eps_;
  RmsNorm after_mlp_, before_, after_;
  const Parameter *router_norm_, *factors_;
  Router router_;
  const Experts* experts_;
};

class SandwichLayer final : public Layer {
 public:
  SandwichLayer(Decoder& model, size_t layer, const SandwichSettings& settings, const Maker<TokenMixer>& mixer,
                const Maker<FeedForward>& feed_forward)
      : before_mixer_(model, layer_prefix(layer) + "input_layernorm", settings.norm),
        after_mixer_(model, layer_prefix(layer) + "post_attention_layernorm", settings.norm),
        before_feed_forward_(model, layer_prefix(layer) + "pre_feedforward_layernorm", settings.norm),
        after_feed_forward_(model, layer_prefix(layer) + "post_feedforward_layernorm", settings.norm),
        mixer_(mixer(model, layer)),
        feed_forward_(feed_forward(model, layer)) {
    if (settings.input_width > 0) input_.emplace(model, layer, settings);
    if (settings.scaled) scale_ = declare_factors(model, layer_prefix(layer) + "layer_scalar", 1);
    if (settings.experts) experts_.emplace(model, layer, *settings.experts, settings.norm);
  }

  Bundle operator()(Context& context, Bundle state, const PassInputs& inputs) const override {
    const auto [start, normed] = before_mixer_(context, state[kResidual], state[kUpdate]);
    Var x = after_mixer_.add_to(context, start, (*mixer_)(context, normed, inputs, state));
    const auto [middle, fed] = before_feed_forward_(context, x, {});
    Var update = (*feed_forward_)(context, fed);
    if (experts_) update = (*experts_)(context, middle, update);
    const Tensor scale = scale_ != nullptr ? scale_->weight.value : Tensor{};
    x = after_feed_forward_.add_to(context, middle, update, input_ ? Tensor{} : scale);
    state[kResidual] = input_ ? input_->add_to(context, x, state, scale) : x;
    state[kUpdate] = {};
    return state;
  }

 private:
  RmsNorm before_mixer_, after_mixer_, before_feed_forward_, after_feed_forward_;
  std::unique_ptr<TokenMixer> mixer_;
  std::unique_ptr<FeedForward> feed_forward_;
  std::optional<InputBranch> input_;
  std::optional<ExpertBranch> experts_;
  const Parameter* scale_ = nullptr;
};

}  // namespace

Maker<Layer> sandwich_layer(const SandwichSettings& settings, Maker<TokenMixer> mixer,
                            Maker<FeedForward> feed_forward) {
  return [settings, mixer = std::move(mixer), feed_forward = std::move(feed_forward)](Decoder& model, size_t layer) {
    return std::make_unique<SandwichLayer>(model, layer, settings, mixer, feed_forward);
  };
}

Maker<LayerInputs> per_layer_inputs(int64_t rows, int64_t width, const NormSettings& norm) {
  return [=](Decoder& model, size_t /*layer*/) { return std::make_unique<PerLayerInputs>(model, rows, width, norm); };
}

}  // namespace ferrule
