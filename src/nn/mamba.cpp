#include "nn/mamba.h"

#include "nn/short_conv.h"

namespace ferrule {
namespace {

class Mamba final : public TokenMixer {
 public:
  Mamba(Model& model, const std::string& block, const MambaSettings& settings)
      : shape_(settings.shape),
        eps_(static_cast<float>(settings.eps)),
        states_{model.declare_state(MixerState::recurrent(shape_.conv_state_size())),
                model.declare_state(MixerState::recurrent(shape_.scan_state_size()))},
        input_(model.declare_linear({{block + "in_proj", shape_.projected()}}, model.hidden_size(),
                                    {.bias = settings.projection_bias})),
        filter_(model, block + "conv1d", shape_.channels(), shape_.taps, settings.conv_bias) {
    const auto for_each_head = [&](const char* name, float initial, float spread) {
      return model.declare({.role = Parameter::Role::Bias,
                            .slices = {{block + name, shape_.heads}},
                            .initial = initial,
                            .initial_spread = spread,
                            .float32 = true});
    };
    // Untrained, the decay rates span 1 to 16 and the steps 0.001 to 0.1, as in Mamba-2's own code.
    a_log_ = for_each_head("A_log", 1.386F, 1.386F);
    dt_bias_ = for_each_head("dt_bias", -4.58F, 2.33F);
    skip_ = for_each_head("D", 1, 0);
    norm_ = model.declare_norm(block + "norm", shape_.width());
    // Mamba's fused kernels read this weight directly and would skip an adapter, so PEFT refuses one.
    output_ = model.declare_linear({{block + "out_proj", model.hidden_size()}}, shape_.width(),
                                   {.kind = LinearTraits::Kind::Unlisted, .bias = settings.projection_bias});
  }

  Var operator()(Context& context, const Var& x, const PassInputs& inputs, Bundle& /*carried*/) const override {
    const ops::MambaWeights weights{
        filter_.weight(), filter_.bias(), a_log_->weight, dt_bias_->weight, skip_->weight, norm_->weight, eps_};
    return (*output_)(context, ops::mamba(context, (*input_)(context, x), shape_, weights, inputs.batch, states_));
  }

 private:
  ops::MambaShape shape_;
  float eps_;
  ops::MambaStates states_;
  const Linear* input_;
  ConvFilter filter_;
  const Parameter *a_log_, *dt_bias_, *skip_, *norm_;
  const Linear* output_;
};

}  // namespace

Maker<TokenMixer> mamba(const MambaSettings& settings) {
  return [settings](Decoder& model, size_t layer) {
    return std::make_unique<Mamba>(model, layer_prefix(layer) + "mixer.", settings);
  };
}

}  // namespace ferrule
