#include "nn/layer.h"

#include <utility>

#include "nn/decoder.h"
#include "ops/basic.h"

namespace ferrule {
namespace {

class PreNormLayer final : public Layer {
 public:
  PreNormLayer(Decoder& model, size_t layer, const NormSettings& norm, const Maker<TokenMixer>& mixer,
               const Maker<FeedForward>& feed_forward, float branch_scale)
      : mixer_norm_(model, layer_prefix(layer) + "input_layernorm", norm),
        feed_forward_norm_(model, layer_prefix(layer) + "post_attention_layernorm", norm),
        mixer_(mixer(model, layer)),
        feed_forward_(feed_forward(model, layer)),
        branch_scale_(branch_scale) {}

  Bundle operator()(Context& context, Bundle state, const PassInputs& inputs) const override {
    const auto [x, normed] = mixer_norm_(context, state[kResidual], state[kUpdate]);
    const Var mixed = ops::scaled(context, (*mixer_)(context, normed, inputs, state), branch_scale_);
    const auto [residual, fed] = feed_forward_norm_(context, x, mixed);
    state[kResidual] = residual;
    state[kUpdate] = ops::scaled(context, (*feed_forward_)(context, fed), branch_scale_);
    return state;
  }

 private:
  RmsNorm mixer_norm_, feed_forward_norm_;
  std::unique_ptr<TokenMixer> mixer_;
  std::unique_ptr<FeedForward> feed_forward_;
  float branch_scale_;
};

}  // namespace

Maker<Layer> pre_norm_layer(NormSettings norm, Maker<TokenMixer> mixer, Maker<FeedForward> feed_forward,
                            float branch_scale) {
  return [=, mixer = std::move(mixer), feed_forward = std::move(feed_forward)](Decoder& model, size_t layer) {
    return std::make_unique<PreNormLayer>(model, layer, norm, mixer, feed_forward, branch_scale);
  };
}

}  // namespace ferrule
