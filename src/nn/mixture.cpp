#include "nn/mixture.h"

#include <algorithm>

#include "core/error.h"
#include "nn/mlp.h"
#include "ops/basic.h"

namespace ferrule {
namespace {

// The rows of all experts of a layer are counted in a kernel's 32 bits.
constexpr int64_t kMaxStackRows = int64_t{1} << 30;

// [tokens, chosen]: 0 where the expert is drawn as missing for this step and call. They are never all missing.
ops::Term draw_present(Context& context, const ops::Routed& routed, size_t call, double miss_share) {
  const Tensor drawn = context.temporary(DType::F32, 1, routed.count);
  context.launch(kernel::Zero{drawn});
  context.launch(kernel::Map{.a = drawn, .out = drawn});
  context.launch(
      kernel::Dropout{drawn, context.step_key, static_cast<uint32_t>(call), static_cast<float>(miss_share), drawn});
  const ops::Term kept = at_least(ops::Term{&context, {drawn}}, 1);
  const ops::Term present = kept + (1 - at_least(total(kept), 1));

  const Tensor out = context.result(DType::F32, routed.experts.rows, routed.experts.cols);
  context.launch(kernel::GatherRows{.table = present.var.value.reshaped(routed.count, 1),
                                    .indices = routed.experts.reshaped(1, out.count()),
                                    .out = out.reshaped(out.count(), 1)});
  return {&context, {out}};
}

}  // namespace

Mixture::Mixture(Model& model, size_t layer, const MixtureSettings& settings)
    : settings_(settings), first_call_(model.routing().calls.size()) {
  const std::string block = layer_prefix(layer) + "mlp.";
  const std::string stored = layer_prefix(layer) + settings.stored_as + ".";
  router_ = model.declare_linear({{block + "gate", settings.experts}}, model.hidden_size(),
                                 {.scores = true, .stored_as = stored + "gate"});
  if (!settings.choice_bias.empty()) {
    bias_ = model.declare({.role = Parameter::Role::Bias,
                           .slices = {{stored + settings.choice_bias, settings.experts}},
                           .float32 = true});
  }
  if (settings.shared_inner > 0) shared_.push_back(make_mlp(model, block + "shared_experts.", settings.shared_inner));
  for (int64_t index = 0; index < settings.shared_experts; ++index)
    shared_.push_back(make_mlp(model, format_text("{}shared_experts.{}.", block, index), settings.inner));
  experts_ = model.declare_experts(
      {block + "experts", stored + "switch_mlp", settings.experts, model.hidden_size(), settings.inner});

  Routing& routing = model.routing();
  routing.experts = settings.experts;
  routing.rule = settings.rule;
  for (int64_t pass = 0; pass < settings.passes; ++pass) routing.calls.push_back({layer, pass, bias_});
}

Var Mixture::shared_part(Context& context, const Var& x) const {
  ops::Term sum;
  for (const auto& mlp : shared_) sum += {&context, (*mlp)(context, x)};
  return shared_.size() > 1 ? (1 / static_cast<float>(shared_.size()) * sum).var : sum.var;
}

Var Mixture::operator()(Context& context, const Var& x) const {
  Tensor choices;
  return pass(context, x, 0, choices);
}

Var Mixture::pass(Context& context, const Var& x, int64_t index, Tensor& choices) const {
  const size_t call = first_call_ + index;
  ops::Term shared{&context, shared_part(context, x)};
  if (const Tap alone = Taps::at(context.taps.routers_alone, call); alone.value)
    ops::feed(context, (*router_)(context, {x.value}), alone);
  ops::Term logits{&context, (*router_)(context, x)};
  ops::feed(context, logits.var, Taps::at(context.taps.routers, call));
  if (index > 0 && settings_.keeps_choices) {
    constexpr float kRuledOut = 1e9F;
    logits = logits + affine(ops::marks(context, choices, settings_.experts), kRuledOut, -kRuledOut);
  }
  ops::Routed routed =
      ops::route(context, logits.var, bias_ != nullptr ? bias_->weight.value : Tensor{}, settings_.rule);
  if (index == 0) choices = routed.experts;

  if (settings_.miss_share > 0 && context.step_key) {
    const ops::Term all{&context, routed.weights};
    const ops::Term kept = all * draw_present(context, routed, call, settings_.miss_share);
    shared = shared * affine(sum_columns(all - kept), 1, 1);
    routed.weights = kept.var;
  }
  return ops::apply_experts(context, x, routed, experts_->weights(), shared.var);
}

MixtureSettings read_mixture(const Config& config, std::string_view experts_key, std::string_view inner_key) {
  const MixtureSettings settings{
      config.size(experts_key), config.size(inner_key), {config.size("num_experts_per_tok")}};
  if (settings.experts > kernel::kMaxExperts)
    config.refuse(experts_key, format_text("but at most {} are supported", kernel::kMaxExperts));
  if (const int64_t most = std::min(settings.experts, kernel::kMaxChosenExperts); settings.rule.chosen > most)
    config.refuse("num_experts_per_tok", format_text("but must be at most {}", most));
  for (const std::string_view key : {inner_key, std::string_view("hidden_size")}) {
    if (const int64_t most = kMaxStackRows / settings.experts; config.size(key) > most)
      config.refuse(key, format_text("but with {} experts at most {} is supported", settings.experts, most));
  }
  return settings;
}

void read_expert_groups(const Config& config, MixtureSettings& settings) {
  ops::RoutingRule& rule = settings.rule;
  rule.groups = config.size("n_group", 1);
  rule.kept_groups = config.size("topk_group", 1);
  const int64_t size = settings.experts / rule.groups;
  if (settings.experts % rule.groups != 0 || (rule.groups > 1 && size < 2))
    config.refuse("n_group", "but must cut the experts into equal groups of at least 2");
  if (rule.kept_groups > rule.groups) config.refuse("topk_group", "but must be at most n_group");
  if (rule.chosen > rule.kept_groups * size) {
    config.refuse("num_experts_per_tok",
                  format_text("but the groups that topk_group keeps have {} experts", rule.kept_groups * size));
  }
}

}  // namespace ferrule
