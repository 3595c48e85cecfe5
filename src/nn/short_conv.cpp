#include "nn/short_conv.h"

#include "ops/short_conv.h"

namespace ferrule {
namespace {

class GatedShortConv final : public TokenMixer {
 public:
  GatedShortConv(Model& model, const std::string& block, int64_t taps, bool bias)
      : state_(model.declare_state(MixerState::recurrent((taps - 1) * model.hidden_size()))),
        input_(
            model.declare_linear({{block + "in_proj", 3 * model.hidden_size()}}, model.hidden_size(), {.bias = bias})),
        filter_(model, block + "conv", model.hidden_size(), taps, bias),
        output_(
            model.declare_linear({{block + "out_proj", model.hidden_size()}}, model.hidden_size(), {.bias = bias})) {}

  Var operator()(Context& context, const Var& x, const PassInputs& inputs, Bundle& /*carried*/) const override {
    const Var projected = (*input_)(context, x);
    return (*output_)(
        context, ops::gated_short_conv(context, projected, filter_.weight(), filter_.bias(), inputs.batch, state_));
  }

 private:
  size_t state_;
  const Linear* input_;
  ConvFilter filter_;
  const Linear* output_;
};

}  // namespace

int64_t read_taps(const Config& config, std::string_view key) {
  const int64_t taps = config.size_up_to(key, kernel::kMaxConvTaps);
  if (taps < 2) config.refuse(key, "but must be at least 2");
  return taps;
}

ConvFilter::ConvFilter(Model& model, const std::string& module, int64_t channels, int64_t taps, bool has_bias)
    : weight_(model.declare({.role = Parameter::Role::Convolution,
                             .slices = {{module + ".weight", channels * taps}},
                             .stack = {channels, 1}})) {
  if (has_bias) bias_ = model.declare({.role = Parameter::Role::Bias, .slices = {{module + ".bias", channels}}});
}

Maker<TokenMixer> gated_short_conv(int64_t taps, bool bias) {
  return [taps, bias](Decoder& model, size_t layer) {
    return std::make_unique<GatedShortConv>(model, layer_prefix(layer) + "conv.", taps, bias);
  };
}

}  // namespace ferrule
