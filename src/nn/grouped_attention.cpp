#include "nn/grouped_attention.h"

#include "core/error.h"

namespace ferrule {
namespace {

using QkNorm = GroupedSettings::QkNorm;

ops::AttentionShape read_attention_shape(const Config& config, int64_t default_head_dim) {
  ops::AttentionShape shape;
  shape.heads = config.size("num_attention_heads");
  shape.kv_heads = config.size("num_key_value_heads", shape.heads);
  shape.head_dim =
      config.count("head_dim", default_head_dim > 0 ? default_head_dim : config.size("hidden_size") / shape.heads);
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
  GroupedAttention(Decoder& model, size_t layer, const GroupedSettings& settings)
      : shape_(settings.shape), norm_(settings.norm), rope_(model.declare_rope(settings.rope)) {
    const std::string prefix = layer_prefix(layer) + "self_attn.";
    const int64_t hidden = model.hidden_size();
    const int64_t queries = shape_.heads * shape_.head_dim;
    const int64_t keys = shape_.kv_heads * shape_.head_dim;
    const bool wide = settings.qk_norm == QkNorm::Whole;
    attend_ = wide ? ops::wide_norm_attention : settings.gated ? ops::gated_attention : ops::self_attention;
    state_ = model.declare_state(
        MixerState::per_token(2 * keys, shape_.head_dim, shape_.window < settings.rope.context ? shape_.window : 0));
    if (settings.qk_norm != QkNorm::None) {
      q_norm_ = model.declare_norm(prefix + "q_norm", wide ? queries : shape_.head_dim, norm_.offset);
      k_norm_ = model.declare_norm(prefix + "k_norm", wide ? keys : shape_.head_dim, norm_.offset);
    }
    qkv_ = model.declare_linear({{prefix + "q_proj", settings.gated ? 2 * queries : queries},
                                 {prefix + "k_proj", keys},
                                 {prefix + "v_proj", keys}},
                                hidden, {.bias = settings.qkv_bias});
    output_ = model.declare_linear({{prefix + "o_proj", hidden}}, queries, {.bias = settings.output_bias});
  }

  Var operator()(Context& context, const Var& x, const PassInputs& inputs, Bundle& /*carried*/) const override {
    ops::QkNorm norm;
    if (q_norm_ != nullptr) norm = {q_norm_->weight, k_norm_->weight, static_cast<float>(norm_.eps), norm_.offset};
    const Var qkv = (*qkv_)(context, x);
    return (*output_)(context, attend_(context, qkv, shape_, norm, inputs.rotations[rope_], inputs.batch, state_));
  }

 private:
  ops::AttentionShape shape_;
  NormSettings norm_;
  size_t rope_;
  size_t state_;
  decltype(&ops::self_attention) attend_;
  const Parameter *q_norm_ = nullptr, *k_norm_ = nullptr;
  const Linear *qkv_, *output_;
};

}  // namespace

GroupedSettings GroupedSettings::with_window(int64_t window) const {
  GroupedSettings windowed = *this;
  windowed.shape.window = window;
  return windowed;
}

// Null means no window; only a missing key means the default.
int64_t read_sliding_window(const Config& config) {
  return config.is_null("sliding_window") ? 0 : config.size("sliding_window", 4096);
}

GroupedSettings read_grouped_attention(const Config& config, int64_t default_head_dim, Rotation rotation) {
  const ops::AttentionShape shape = read_attention_shape(config, default_head_dim);
  if (rotation == Rotation::WholeHeads) refuse_partial_rotation(config);
  const bool bias = config.flag("attention_bias", false);
  return {.shape = shape,
          .rope = read_rope(
              config, rotation == Rotation::WholeHeads ? shape.head_dim : read_rotated_dims(config, shape.head_dim)),
          .qkv_bias = bias,
          .output_bias = bias,
          .norm = read_norm(config)};
}

Maker<TokenMixer> grouped_attention(const GroupedSettings& settings) {
  return
      [settings](Decoder& model, size_t layer) { return std::make_unique<GroupedAttention>(model, layer, settings); };
}

}  // namespace ferrule
