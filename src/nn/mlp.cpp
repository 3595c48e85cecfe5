#include "nn/mlp.h"

#include "nn/decoder.h"
#include "ops/activation.h"

namespace ferrule {
namespace {

const Linear* declare_gate_up(Model& model, const std::string& prefix, const MlpSettings& settings) {
  std::vector<Linear::Projection> projections;
  if (settings.activation.is_gated()) projections.push_back({prefix + settings.names.gate, settings.inner});
  projections.push_back({prefix + settings.names.up, settings.inner});
  return model.declare_linear(std::move(projections), model.hidden_size(), {.bias = settings.bias});
}

class Mlp final : public FeedForward {
 public:
  Mlp(Model& model, const std::string& prefix, const MlpSettings& settings)
      : activation_(settings.activation),
        gate_up_(declare_gate_up(model, prefix, settings)),
        down_(model.declare_linear({{prefix + settings.names.down, model.hidden_size()}}, settings.inner,
                                   {.bias = settings.bias})) {}

  Var operator()(Context& context, const Var& x) const override {
    return (*down_)(context, ops::activate(context, (*gate_up_)(context, x), activation_));
  }

 private:
  kernel::Activation activation_;
  const Linear *gate_up_, *down_;
};

}  // namespace

Maker<FeedForward> mlp(const MlpSettings& settings) {
  return [settings](Decoder& model, size_t layer) {
    return make_mlp(model, layer_prefix(layer) + settings.names.block + ".", settings);
  };
}

std::unique_ptr<FeedForward> make_mlp(Model& model, const std::string& prefix, const MlpSettings& settings) {
  return std::make_unique<Mlp>(model, prefix, settings);
}

}  // namespace ferrule
