#include "nn/layer.h"

#include <type_traits>
#include <utility>

#include "nn/decoder.h"
#include "ops/basic.h"

namespace ferrule {
namespace {

class PreNormLayer final : public Layer {
 public:
  PreNormLayer(Decoder& model, size_t layer, const PreNormSettings& settings, const Maker<TokenMixer>& mixer,
               const Maker<FeedForward>& feed_forward)
      : mixer_norm_(model, layer_prefix(layer) + settings.mixer_norm, settings.norm),
        feed_forward_norm_(model, layer_prefix(layer) + settings.feed_forward_norm, settings.norm),
        mixer_(mixer(model, layer)),
        feed_forward_(feed_forward(model, layer)),
        branch_scale_(settings.branch_scale) {}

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

template <class Part>
class OnePartLayer final : public Layer {
 public:
  static Maker<Layer> maker(NormSettings norm, const std::string& norm_name, Maker<Part> part) {
    return [=, part = std::move(part)](Decoder& model, size_t layer) {
      const RmsNorm own(model, layer_prefix(layer) + norm_name, norm);
      return std::make_unique<OnePartLayer>(own, part(model, layer));
    };
  }

  OnePartLayer(const RmsNorm& norm, std::unique_ptr<Part> part) : norm_(norm), part_(std::move(part)) {}

  Bundle operator()(Context& context, Bundle state, [[maybe_unused]] const PassInputs& inputs) const override {
    const auto [x, normed] = norm_(context, state[kResidual], state[kUpdate]);
    // Without an update, x is still the earlier block's value, which does not last until the next layer reads it.
    state[kResidual] = state[kUpdate].value ? x : ops::affine({&context, x}, 1, 0).var;
    if constexpr (std::is_same_v<Part, TokenMixer>) {
      state[kUpdate] = (*part_)(context, normed, inputs, state);
    } else {
      state[kUpdate] = (*part_)(context, normed);
    }
    return state;
  }

 private:
  RmsNorm norm_;
  std::unique_ptr<Part> part_;
};

}  // namespace

Maker<Layer> pre_norm_layer(const PreNormSettings& settings, Maker<TokenMixer> mixer, Maker<FeedForward> feed_forward) {
  return [settings, mixer = std::move(mixer), feed_forward = std::move(feed_forward)](Decoder& model, size_t layer) {
    return std::make_unique<PreNormLayer>(model, layer, settings, mixer, feed_forward);
  };
}

Maker<Layer> one_part_layer(NormSettings norm, const std::string& norm_name, Maker<TokenMixer> part) {
  return OnePartLayer<TokenMixer>::maker(norm, norm_name, std::move(part));
}

Maker<Layer> one_part_layer(NormSettings norm, const std::string& norm_name, Maker<FeedForward> part) {
  return OnePartLayer<FeedForward>::maker(norm, norm_name, std::move(part));
}

}  // namespace ferrule
