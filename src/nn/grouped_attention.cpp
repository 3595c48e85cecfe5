#include "nn/grouped_attention.h"

#include <algorithm>

#include "core/error.h"

namespace ferrule {
namespace {

using QkNorm = GroupedTraits::QkNorm;

ops::AttentionShape read_attention_shape(const Config& config, const GroupedTraits& traits) {
  ops::AttentionShape shape;
  shape.heads = config.size("num_attention_heads");
  shape.kv_heads = config.size("num_key_value_heads", shape.heads);
  shape.head_dim =
      config.count("head_dim", traits.head_dim > 0 ? traits.head_dim : config.size("hidden_size") / shape.heads);
  if (shape.heads % shape.kv_heads != 0) config.refuse("num_key_value_heads", "but must divide num_attention_heads");
  if (shape.heads > 4096) config.refuse("num_attention_heads", "but at most 4096 are supported");
  if (shape.head_dim < 2 || shape.head_dim % 2 != 0 || shape.head_dim > kernel::kMaxHeadDim) {
    throw InputError("{}: the head size (head_dim) is {}, but must be even and from 2 to {}", config.origin(),
                     shape.head_dim, kernel::kMaxHeadDim);
  }
  return shape;
}

class GroupedAttention final : public TokenMixer {
 public:
  GroupedAttention(Model& model, size_t layer, const DecoderSettings& settings, const GroupedTraits& traits)
      : shape_(settings.attention),
        eps_(static_cast<float>(settings.norm_eps)),
        wide_(traits.qk_norm == QkNorm::Whole) {
    const std::string prefix = layer_prefix(layer) + "self_attn.";
    const int64_t hidden = model.hidden_size();
    const int64_t queries = shape_.heads * shape_.head_dim;
    const int64_t keys = shape_.kv_heads * shape_.head_dim;
    shape_.window = traits.windowed_layers.empty() || traits.windowed_layers[layer] ? traits.window : 0;
    state_ = model.declare_state(MixerState::per_token(2 * keys, shape_.head_dim, shape_.window));
    if (traits.qk_norm != QkNorm::None) {
      q_norm_ = model.declare_norm(prefix + "q_norm", wide_ ? queries : shape_.head_dim);
      k_norm_ = model.declare_norm(prefix + "k_norm", wide_ ? keys : shape_.head_dim);
    }
    qkv_ = model.declare_linear({{prefix + "q_proj", queries}, {prefix + "k_proj", keys}, {prefix + "v_proj", keys}},
                                hidden, {.bias = traits.qkv_bias});
    output_ = model.declare_linear({{prefix + "o_proj", hidden}}, queries, {.bias = traits.output_bias});
  }

  Var operator()(Context& context, const Var& x, const MixerInputs& inputs) const override {
    const ops::QkNorm norm = q_norm_ != nullptr ? ops::QkNorm{q_norm_->weight, k_norm_->weight, eps_} : ops::QkNorm{};
    const auto attend = wide_ ? ops::wide_norm_attention : ops::self_attention;
    const Var qkv = (*qkv_)(context, x);
    return (*output_)(context, attend(context, qkv, shape_, norm, inputs.rotation, inputs.batch, state_));
  }

 private:
  ops::AttentionShape shape_;
  float eps_;
  bool wide_;
  size_t state_;
  const Parameter *q_norm_ = nullptr, *k_norm_ = nullptr;
  const Linear *qkv_, *output_;
};

}  // namespace

// Null means no window; only a missing key means the default.
int64_t read_sliding_window(const Config& config) {
  return config.is_null("sliding_window") ? 0 : config.size("sliding_window", 4096);
}

DecoderSettings read_grouped_settings(const Config& config, const GroupedTraits& traits) {
  const ops::AttentionShape shape = read_attention_shape(config, traits);
  const bool may_be_partial = traits.qk_norm == QkNorm::Whole;
  if (!may_be_partial) refuse_partial_rotation(config);
  DecoderSettings settings{
      shape, config.positive("rms_norm_eps", 1e-6),
      read_rope(config, may_be_partial ? read_rotated_dims(config, shape.head_dim) : shape.head_dim)};
  const bool windowed = traits.windowed_layers.empty() || std::ranges::count(traits.windowed_layers, true) > 0;
  if (windowed && traits.window < settings.rope.context) settings.attention.window = traits.window;
  return settings;
}

std::unique_ptr<TokenMixer> make_grouped_attention(Model& model, size_t layer, const DecoderSettings& settings,
                                                   const GroupedTraits& traits) {
  return std::make_unique<GroupedAttention>(model, layer, settings, traits);
}

}  // namespace ferrule
