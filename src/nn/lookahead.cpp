#include "nn/lookahead.h"

#include <utility>

#include "ops/basic.h"

namespace ferrule {

LookaheadHead::LookaheadHead(Model& model, const Config& config, std::vector<size_t> layers)
    : detached_(config.flag("lookahead_input_detach", false)) {
  Routing& routing = model.routing();
  routing.lookahead_steps = config.size("lookahead_steps");
  if (routing.lookahead_steps > 64) config.refuse("lookahead_steps", "but at most 64 are supported");
  if (model.hidden_size() < 4) config.refuse("hidden_size", "but a lookahead head needs at least 4");
  if (config.flag("layer_aware_lookahead", false)) routing.lookahead_layers = std::move(layers);
  const std::string prefix = "model.lookahead_router.";
  constexpr auto kKind = LinearTraits::Kind::Auxiliary;
  const int64_t inner = model.hidden_size() / 4;
  in_ = model.declare_linear({{prefix + "proj.0", inner}}, model.hidden_size(), {.kind = kKind});
  out_ = model.declare_linear({{prefix + "proj.2", routing.lookahead_width()}}, inner, {.kind = kKind, .scores = true});
}

Var LookaheadHead::logits(Context& context, const Var& hidden) const {
  const ops::Term inner{&context, (*in_)(context, hidden)};
  return (*out_)(context, (inner * sigmoid(inner)).var);
}

void LookaheadHead::operator()(Context& context, const Var& hidden, const Batch& batch) const {
  if (const Tap& tap = context.taps.lookahead; tap.value)
    ops::feed(context, logits(context, detached_ ? Var{hidden.value} : hidden), tap);
  if (batch.paged != nullptr && context.on_lookahead)
    context.on_lookahead(logits(context, {hidden.value.row_range(hidden.value.rows - 1, 1)}).value);
}

}  // namespace ferrule
