#include "models/chronos/loop.h"

#include "ops/norm.h"

namespace ferrule::chronos {
namespace {

using ops::Term;

Term row_of(Context& context, const Parameter* table, int64_t row, int64_t width) {
  return ops::parameter(context, table->weight).col_range(row * width, width);
}

Term mean_square(const Term& x) { return 1 / static_cast<float>(x.cols()) * sum_columns(x * x); }

// For each token: passes past the first, drift of the earlier states from the last, and curvature.
Term costs_of(std::span<const Term> given, const Term& extra_passes) {
  std::vector<Term> states;
  for (const Term& state : given) states.push_back(state.as(DType::F32));
  Term drift;
  Term curvature;
  for (size_t i = 1; i < states.size(); ++i) {
    drift += mean_square(states[i - 1] - states.back());
    if (i > 1) curvature += mean_square(states[i] - 2 * states[i - 1] + states[i - 2]);
  }
  const Term none = 0 * drift.detached();
  const auto depth = static_cast<float>(states.size());
  return ops::join_columns(
      {extra_passes ? extra_passes : none, 1 / (depth - 1) * drift, curvature ? 1 / (depth - 2) * curvature : none});
}

}  // namespace

LoopController::LoopController(Model& model, const LoopSettings& settings, float eps) : settings_(settings), eps_(eps) {
  const std::string prefix(kPrefix);
  const auto declare = [&](const char* name, int64_t size, std::vector<int64_t> stack, float initial) {
    return model.declare({.role = Parameter::Role::Bias,
                          .slices = {{prefix + name, size}},
                          .stack = std::move(stack),
                          .spared = true,
                          .initial = initial});
  };
  const int64_t width = model.hidden_size();
  const auto looped = static_cast<int64_t>(settings.end - settings.first);
  passes_ = declare("loop_embeddings", settings.depth * width, {settings.depth}, 0);
  layers_ = declare("group_embeddings", looped * width, {looped}, 0);
  steps_ = declare("step_sizes", looped, {}, settings.first_step);
  norm_ = model.declare_norm(prefix + "halting_norm", width);
  head_ = declare("halting_head.weight", width, {1}, 0);
  head_bias_ = declare("halting_head.bias", 1, {}, -1);
}

Term LoopController::conditioned(const Term& state, size_t layer, int64_t pass) const {
  Context& context = *state.context;
  const auto group = static_cast<int64_t>(layer - settings_.first);
  return state + (row_of(context, passes_, pass, state.cols()) + row_of(context, layers_, group, state.cols()));
}

Term LoopController::stepped(const Term& state, const Term& refined, size_t layer) const {
  const Term stored = row_of(*state.context, steps_, static_cast<int64_t>(layer - settings_.first), 1).as(DType::F32);
  const float least = settings_.least_step;
  const float most = settings_.most_step;
  const Term step = settings_.step_by_sigmoid ? affine(sigmoid(stored), most - least, least)
                                              : 0 - larger(0 - larger(stored, least), -most);
  return state + step * (refined - state);
}

std::vector<Term> LoopController::halting_weights(std::span<const Term> states) const {
  Context& context = *states.front().context;
  std::vector<Term> weights;
  Term left = affine(sum_columns(states.front().detached()), 0, 1);
  for (const Term& state : states.first(states.size() - 1).subspan(settings_.least_depth - 1)) {
    const Term normed{&context, ops::add_rms_norm(context, state.var, {}, norm_->weight, eps_).normed};
    const Term wanted = sigmoid(sum_columns(normed.as(DType::F32) * ops::parameter(context, head_->weight)) +
                                ops::parameter(context, head_bias_->weight));
    // A token that has halted has nothing left, and so takes that.
    const Term halts = at_least(wanted - left, settings_.threshold - 1);
    weights.push_back(halts * left + (1 - halts) * wanted);
    left = left - weights.back();
  }
  weights.push_back(left);
  return weights;
}

Term LoopController::result(std::span<const Term> states, const Tap& costs) const {
  Context& context = *states.front().context;
  Term output;
  Term extra_passes;
  if (settings_.halts && context.progress().value_or(settings_.halts_from) >= settings_.halts_from) {
    int64_t pass = settings_.least_depth - 1;
    for (const Term& weight : halting_weights(states)) {
      output += weight * states[pass];
      if (costs.value) extra_passes += static_cast<float>(pass) * weight;
      ++pass;
    }
  }
  if (costs.value) ops::feed(context, costs_of(states, extra_passes).var, costs);
  return output ? output : states.back();
}

}  // namespace ferrule::chronos
