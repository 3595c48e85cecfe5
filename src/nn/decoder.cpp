#include "nn/decoder.h"

#include <cmath>
#include <optional>
#include <utility>

#include "core/error.h"
#include "nn/lookahead.h"
#include "ops/norm.h"

namespace ferrule {
namespace {

// A layer's update joins the residual stream in the next norm, which saves a pass over both.
enum Slot : uint8_t { kResidual, kUpdate, kChosenKeys };

class Decoder final : public Model {
 public:
  Decoder(const Config& config, DecoderSettings settings,
          const std::function<LayerParts(Model&, size_t)>& declare_parts)
      : Model(config), settings_(std::move(settings)), eps_(static_cast<float>(settings_.norm_eps)) {
    config.choice("hidden_act", {"silu", "swish"});
    frequencies_ = declare_constant("rope.frequencies", settings_.rope.frequencies);
    max_context_ = settings_.rope.context;
    for (size_t index = 0; index < layer_count_; ++index) {
      declared_layer_ = index;
      layers_.push_back({declare_norm(layer_prefix(index) + "input_layernorm", hidden_size()),
                         declare_norm(layer_prefix(index) + "post_attention_layernorm", hidden_size()),
                         declare_parts(*this, index)});
    }
    final_norm_ = declare_norm("model.norm", hidden_size());
    if (!experts().empty() && config.count("lookahead_steps", 0) > 0) {
      if (layer_count_ < 2) config.refuse("lookahead_steps", "but a model of one layer has nothing to look ahead to");
      std::vector<size_t> routed;
      for (const Routing::Call& call : routing().calls) routed.push_back(call.layer);
      lookahead_.emplace(*this, config, routed);
    }
    // Random attention averages its context, and so makes all tokens alike, which would then pick the same experts.
    // An embedding that outweighs the layers keeps them apart. As a head, it would only repeat its token.
    if (!experts().empty() && !head_is_tied())
      embedding_->random_gain = 50 * std::sqrt(static_cast<float>(layer_count_));
  }

  const DecoderSettings& settings() const { return settings_; }

  Bundle embed(Context& context, const Batch& batch) const override {
    return {look_up(context, batch, final_norm_->weight.value.dtype), Var{}, Var{}};
  }

  Bundle run_layers(Context& context, const Batch& batch, Bundle state, size_t first, size_t last) const override {
    MixerInputs inputs{batch, ops::rope_table(context, batch, frequencies_->weight.value, settings_.rope.magnitude),
                       state[kChosenKeys].value};
    // Chosen keys outlive a block and have no gradient, so they pass by the blocks.
    state.pop_back();
    for (size_t index = first; index < last; ++index) {
      inputs.chosen_keys = layers_[index].parts.mixer->place_chosen_keys(context, batch, inputs.chosen_keys);
      state = context.block(state, [this, &context, inputs, index](const Bundle& in) {
        return run_layer(context, layers_[index], inputs, in);
      });
    }
    state.push_back({inputs.chosen_keys});
    return state;
  }

  Var finish(Context& context, const Bundle& state) const override {
    return ops::add_rms_norm(context, state[kResidual], state[kUpdate], final_norm_->weight, eps_).normed;
  }

  std::vector<BorderPart> border_before(size_t layer, DType dtype) const override {
    return {
        {dtype, hidden_size()}, {dtype, hidden_size()}, {DType::I32, layers_.at(layer).parts.mixer->borrowed_keys()}};
  }

 private:
  struct Layer {
    const Parameter *mixer_norm, *feed_forward_norm;
    LayerParts parts;
  };

  Bundle run_layer(Context& context, const Layer& layer, const MixerInputs& inputs, const Bundle& in) const {
    const auto [x, normed] = ops::add_rms_norm(context, in[kResidual], in[kUpdate], layer.mixer_norm->weight, eps_);
    if (lookahead_ && &layer == &layers_[1]) (*lookahead_)(context, x, inputs.batch);
    const Var mixed = (*layer.parts.mixer)(context, normed, inputs);
    const auto [residual, fed] = ops::add_rms_norm(context, x, mixed, layer.feed_forward_norm->weight, eps_);
    return {residual, (*layer.parts.feed_forward)(context, fed)};
  }

  DecoderSettings settings_;
  float eps_;
  const Parameter* frequencies_;
  const Parameter* final_norm_;
  std::vector<Layer> layers_;
  std::optional<LookaheadHead> lookahead_;
};

}  // namespace

std::string layer_prefix(size_t layer) { return format_text("model.layers.{}.", layer); }

std::unique_ptr<Model> make_decoder(const Config& config, const DecoderSettings& settings,
                                    const std::function<LayerParts(Model& model, size_t layer)>& declare) {
  return std::make_unique<Decoder>(config, settings, declare);
}

const DecoderSettings& decoder_settings(const Model& model) {
  const auto* decoder = dynamic_cast<const Decoder*>(&model);
  if (decoder == nullptr) throw InputError("this architecture cannot be written in this format; use --format hf");
  return decoder->settings();
}

}  // namespace ferrule
