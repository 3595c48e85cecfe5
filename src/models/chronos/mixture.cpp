#include "models/chronos/mixture.h"

#include "core/error.h"
#include "nn/mlp.h"
#include "ops/basic.h"

namespace ferrule::chronos {
namespace {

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

Mixture::Mixture(Model& model, size_t layer, const ExpertSettings& settings, int64_t passes)
    : miss_share_(settings.miss_share),
      keeps_choices_(settings.keeps_choices),
      router_(model, layer, settings.routed, passes) {
  for (int64_t index = 0; index < settings.shared_experts; ++index) {
    shared_.push_back(
        make_mlp(model, format_text("{}mlp.shared_experts.{}.", layer_prefix(layer), index), {settings.routed.inner}));
  }
  experts_ = declare_experts(model, layer, settings.routed);
  model.routing().has_stand_in = !shared_.empty();
}

Var Mixture::shared_mean(Context& context, const Var& x) const {
  ops::Term sum;
  for (const auto& shared : shared_) sum += {&context, (*shared)(context, x)};
  return shared_.size() > 1 ? (1 / static_cast<float>(shared_.size()) * sum).var : sum.var;
}

Var Mixture::operator()(Context& context, const Var& x, int64_t pass, Tensor& choices) const {
  ops::Term shared{&context, shared_mean(context, x)};
  ops::Term logits{&context, router_.logits(context, x, pass)};
  if (pass > 0 && keeps_choices_) {
    constexpr float kRuledOut = 1e9F;
    logits = logits + affine(ops::marks(context, choices, experts_->count()), kRuledOut, -kRuledOut);
  }
  ops::Routed routed = router_.route(context, logits.var);
  if (pass == 0) choices = routed.experts;

  if (miss_share_ > 0 && context.step_key) {
    const ops::Term all{&context, routed.weights};
    const ops::Term kept = all * draw_present(context, routed, router_.call(pass), miss_share_);
    shared = shared * affine(sum_columns(all - kept), 1, 1);
    routed.weights = kept.var;
  }
  return ops::apply_experts(context, x, routed, experts_->weights(), shared.var);
}

}  // namespace ferrule::chronos
