#include "nn/decoder.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/rounding.h"

namespace ferrule {

Decoder::Decoder(const Config& config, const StoredForm& stored, const DecoderPlan& plan)
    : Model(config, stored),
      embedding_scale_(plan.embedding_scale),
      rounds_embedding_scale_(plan.rounds_embedding_scale) {
  if (!plan.reads_activation) config.choice("hidden_act", {"silu", "swish"});
  logit_soft_cap_ = plan.head.soft_cap;
  set_owner({Owner::Part::Embedding});
  if (plan.layer_inputs) layer_inputs_ = plan.layer_inputs(*this, 0);
  for (size_t index = 0; index < layer_count_; ++index) {
    set_owner(Owner::of_layer(index));
    layers_.push_back(plan.layer(index)(*this, index));
  }
  if (ropes_.empty()) max_context_ = config.size("max_position_embeddings", 2048);
  set_owner({Owner::Part::Head});
  head_transform_ = std::make_unique<Head>(*this, plan.head);
  set_aside_prediction_layers(config);
  if (experts().empty()) return;
  if (config.count("lookahead_steps", 0) > 0) declare_lookahead(config);
  // Random attention averages its context, and so makes all tokens alike, which would then pick the same experts.
  // An embedding that outweighs the layers keeps them apart. As a head, it would only repeat its token.
  if (!head_is_tied()) embedding_->random_gain = 50 * std::sqrt(static_cast<float>(layer_count_));
}

void Decoder::declare_lookahead(const Config& config) {
  if (layer_count_ < 2) config.refuse("lookahead_steps", "but a model of one layer has nothing to look ahead to");
  std::vector<size_t> routed;
  for (const Routing::Call& call : routing().calls) routed.push_back(call.layer);
  lookahead_.emplace(*this, config, routed);
}

// Multi-token prediction (MTP) has a module of its own, or layers after the last.
void Decoder::set_aside_prediction_layers(const Config& config) {
  constexpr int64_t kMostLayers = 64;
  for (const char* prefix : {"mtp.", "model.mtp"}) declare_set_aside(prefix);
  const int64_t count =
      config.count("num_nextn_predict_layers", config.count("num_mtp_layers", config.count("num_mtp_modules", 0)));
  for (int64_t extra = 0; extra < std::min(count, kMostLayers); ++extra)
    declare_set_aside(layer_prefix(layer_count_ + extra));
}

size_t Decoder::declare_rope(const Rope& rope) {
  const auto same = std::ranges::find_if(ropes_, [&](const RopeTable& table) {
    return table.frequencies->constant == rope.frequencies && table.magnitude == rope.magnitude;
  });
  if (same != ropes_.end()) return static_cast<size_t>(same - ropes_.begin());
  max_context_ = ropes_.empty() ? rope.context : std::min(max_context_, rope.context);
  ropes_.push_back({declare_constant(format_text("rope.{}", ropes_.size()), rope.frequencies), rope.magnitude});
  return ropes_.size() - 1;
}

size_t Decoder::declare_carried(const std::string& name, int64_t cols, Use use, std::optional<DType> dtype) {
  const auto index = static_cast<size_t>(std::ranges::find(carried_, name, &Carried::name) - carried_.begin());
  if (index == carried_.size()) carried_.push_back({name, cols, dtype});
  carried_[index].uses.emplace_back(declaring_.layer, use);
  return kFirstCarried + index;
}

Bundle Decoder::embed(Context& context, const Batch& batch) const {
  Bundle state(kFirstCarried + carried_.size());
  const DType dtype = head_transform_->dtype();
  const float scale = rounds_embedding_scale_ ? rounded_to(dtype, embedding_scale_) : embedding_scale_;
  state[kResidual] = ops::scaled(context, look_up(context, batch, dtype), scale);
  if (layer_inputs_) (*layer_inputs_)(context, batch, state);
  return state;
}

Bundle Decoder::run_layers(Context& context, const Batch& batch, Bundle state, size_t first, size_t last) const {
  PassInputs inputs{batch};
  for (const auto& [frequencies, magnitude] : ropes_)
    inputs.rotations.push_back(ops::rope_table(context, batch, frequencies->weight.value, magnitude));
  for (size_t index = first; index < last; ++index) {
    state = context.block(state, [this, &context, inputs, index](const Bundle& in) {
      if (lookahead_ && index == 1 && LookaheadHead::is_wanted(context, inputs.batch)) {
        const ops::Term hidden = ops::Term{&context, in[kResidual]} + ops::Term{&context, in[kUpdate]};
        (*lookahead_)(context, hidden.var, inputs.batch);
      }
      return (*layers_[index])(context, in, inputs);
    });
  }
  return state;
}

Var Decoder::finish(Context& context, const Bundle& state) const {
  return (*head_transform_)(context, state[kResidual], state[kUpdate]);
}

std::vector<BorderPart> Decoder::border_before(size_t layer, DType dtype) const {
  std::vector<BorderPart> parts(kFirstCarried, {dtype, hidden_size()});
  for (const Carried& value : carried_) {
    const auto next = std::ranges::find_if(value.uses, [&](const auto& use) { return use.first >= layer; });
    const bool is_read = next != value.uses.end() && next->second == Use::Reads;
    parts.push_back({value.dtype.value_or(dtype), is_read ? value.cols : 0});
  }
  return parts;
}

}  // namespace ferrule
