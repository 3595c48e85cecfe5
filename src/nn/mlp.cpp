#include "nn/mlp.h"

#include "nn/decoder.h"
#include "ops/activation.h"

namespace ferrule {
namespace {

class Mlp final : public FeedForward {
 public:
  Mlp(Model& model, const std::string& prefix, int64_t inner, bool bias)
      : gate_up_(model.declare_linear({{prefix + "gate_proj", inner}, {prefix + "up_proj", inner}}, model.hidden_size(),
                                      {.bias = bias})),
        down_(model.declare_linear({{prefix + "down_proj", model.hidden_size()}}, inner, {.bias = bias})) {}

  Var operator()(Context& context, const Var& x) const override {
    return (*down_)(context, ops::swiglu(context, (*gate_up_)(context, x)));
  }

 private:
  const Linear *gate_up_, *down_;
};

}  // namespace

Maker<FeedForward> mlp(int64_t inner, bool bias) {
  return [=](Decoder& model, size_t layer) { return make_mlp(model, layer_prefix(layer) + "mlp.", inner, bias); };
}

std::unique_ptr<FeedForward> make_mlp(Model& model, const std::string& prefix, int64_t inner, bool bias) {
  return std::make_unique<Mlp>(model, prefix, inner, bias);
}

}  // namespace ferrule
