#include "nn/delta_net.h"

#include <optional>

#include "core/error.h"
#include "nn/short_conv.h"
#include "ops/columns.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;
using Runs = kernel::PackColumns::Runs;

// From `groups` repetitions of parts of these widths, to each part's columns together.
Runs ungrouping(int64_t groups, std::initializer_list<int64_t> widths) {
  int64_t step = 0;
  for (const int64_t width : widths) step += width;
  Runs runs;
  size_t index = 0;
  int64_t first = 0;
  for (const int64_t width : widths) {
    runs.at(index++) = {first, width, groups, step};
    first += width;
  }
  return runs;
}

class DeltaNet final : public TokenMixer {
 public:
  DeltaNet(Model& model, size_t layer, const DeltaNetSettings& settings) : settings_(settings) {
    const ops::DeltaNetShape& shape = settings.shape;
    const std::string prefix = layer_prefix(layer) + "linear_attn.";
    const int64_t hidden = model.hidden_size();
    const int64_t heads = shape.value_heads;
    states_ = {model.declare_state(MixerState::recurrent(shape.conv_state_size())),
               model.declare_state(MixerState::recurrent(shape.delta_state_size()))};
    // An error in the decay grows with every token, so the gates' few rows are not quantized.
    if (settings.grouped_projections) {
      qkvz_ = model.declare_linear({{prefix + "in_proj_qkvz", shape.channels() + shape.value_width()}}, hidden);
      ba_ = model.declare_linear({{prefix + "in_proj_ba", 2 * heads}}, hidden, {.spared = true});
    } else {
      qkvz_ = model.declare_linear(
          {{prefix + "in_proj_qkv", shape.channels()}, {prefix + "in_proj_z", shape.value_width()}}, hidden);
      ba_ = model.declare_linear({{prefix + "in_proj_b", heads}, {prefix + "in_proj_a", heads}}, hidden,
                                 {.spared = true});
    }
    conv_.emplace(model, prefix + "conv1d", shape.channels(), shape.taps);
    // Untrained decay rates span the range that transformers draws them from, 0.01 to 16.
    a_log_ = model.declare({.role = Role::Bias,
                            .slices = {{prefix + "A_log", heads}},
                            .initial = -0.916F,
                            .initial_spread = 3.689F,
                            .float32 = true});
    dt_bias_ =
        model.declare({.role = Role::Bias, .slices = {{prefix + "dt_bias", heads}}, .initial = 1, .float32 = true});
    norm_ = model.declare_norm(prefix + "norm", shape.value_dim);
    output_ = model.declare_linear({{prefix + "out_proj", hidden}}, shape.value_width());
  }

  Var operator()(Context& context, const Var& x, const PassInputs& inputs, Bundle& /*carried*/) const override {
    const ops::DeltaNetShape& shape = settings_.shape;
    Var ba = (*ba_)(context, x);
    Var qkvz = (*qkvz_)(context, x);
    if (settings_.grouped_projections) {
      const int64_t heads = shape.value_heads / shape.key_heads;
      const int64_t values = heads * shape.value_dim;
      qkvz =
          ops::pack_columns(context, qkvz, ungrouping(shape.key_heads, {shape.key_dim, shape.key_dim, values, values}));
      ba = ops::pack_columns(context, ba, ungrouping(shape.key_heads, {heads, heads}));
    }
    const ops::DeltaNetWeights weights{conv_->weight(), a_log_->weight, dt_bias_->weight, norm_->weight,
                                       static_cast<float>(settings_.eps)};
    return (*output_)(context, ops::gated_delta_net(context, qkvz, ba, shape, weights, inputs.batch, states_));
  }

 private:
  DeltaNetSettings settings_;
  ops::DeltaNetStates states_;
  const Linear *qkvz_, *ba_, *output_;
  std::optional<ConvFilter> conv_;
  const Parameter *a_log_, *dt_bias_, *norm_;
};

}  // namespace

DeltaNetSettings read_delta_net(const Config& config) {
  constexpr int64_t kMaxHeads = 4096;
  const ops::DeltaNetShape shape{.key_heads = config.size_up_to("linear_num_key_heads", kMaxHeads),
                                 .value_heads = config.size_up_to("linear_num_value_heads", kMaxHeads),
                                 .key_dim = config.size_up_to("linear_key_head_dim", kernel::kMaxDeltaHeadDim),
                                 .value_dim = config.size_up_to("linear_value_head_dim", kernel::kMaxDeltaHeadDim),
                                 .taps = read_taps(config, "linear_conv_kernel_dim")};
  if (shape.value_heads % shape.key_heads != 0)
    config.refuse("linear_num_key_heads", "but must divide linear_num_value_heads");
  config.choice("output_gate_type", {"silu", "swish"});
  return {shape, read_norm(config).eps};
}

Maker<TokenMixer> delta_net(const DeltaNetSettings& settings) {
  return [settings](Decoder& model, size_t layer) { return std::make_unique<DeltaNet>(model, layer, settings); };
}

}  // namespace ferrule
