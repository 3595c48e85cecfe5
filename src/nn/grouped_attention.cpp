#include "nn/grouped_attention.h"

#include "core/error.h"

namespace ferrule {
namespace {

using QkNorm = GroupedSettings::QkNorm;
using Sharing = SharedKeys::Role;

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
      : layer_{.shape = settings.shape,
               .eps = static_cast<float>(settings.norm.eps),
               .norm_offset = settings.norm.offset,
               .norms_values = settings.norms_values,
               .values_are_keys = settings.values_are_keys},
        sharing_(settings.shared.role) {
    const ops::AttentionShape& shape = settings.shape;
    const AttentionNames& names = settings.names;
    const std::string prefix = layer_prefix(layer) + names.block + ".";
    const int64_t hidden = model.hidden_size();
    const int64_t queries = shape.heads * shape.head_dim;
    const int64_t keys = shape.kv_heads * shape.head_dim;
    const bool wide = settings.qk_norm == QkNorm::Whole;
    const bool has_keys = sharing_ != Sharing::Uses;
    attend_ = wide ? ops::wide_norm_attention : settings.gated ? ops::gated_attention : ops::self_attention;
    if (!settings.rope.frequencies.empty()) rope_ = model.declare_rope(settings.rope);
    declare_cache(model, settings, 2 * keys);
    if (settings.qk_norm != QkNorm::None) {
      q_norm_ = model.declare_norm(prefix + names.q_norm, wide ? queries : shape.head_dim, layer_.norm_offset);
      if (has_keys)
        k_norm_ = model.declare_norm(prefix + names.k_norm, wide ? keys : shape.head_dim, layer_.norm_offset);
    }
    if (settings.sinks)
      sinks_ =
          model.declare({.role = Parameter::Role::Bias, .slices = {{prefix + "sinks", shape.heads}}, .float32 = true});

    std::vector<Linear::Projection> projections = {{prefix + "q_proj", settings.gated ? 2 * queries : queries}};
    if (has_keys) projections.push_back({prefix + "k_proj", keys});
    if (has_keys && !settings.values_are_keys) projections.push_back({prefix + "v_proj", keys});
    qkv_ = model.declare_linear(std::move(projections), hidden, {.bias = settings.qkv_bias});
    output_ = model.declare_linear({{prefix + names.output, hidden}}, queries, {.bias = settings.output_bias});
    if (has_keys) return;
    // Some checkpoints have these for such a layer all the same.
    for (const std::string& unused : {std::string("k_proj"), std::string("v_proj"), names.k_norm})
      model.declare_set_aside(prefix + unused + ".");
  }

  Var operator()(Context& context, const Var& x, const PassInputs& inputs, Bundle& carried) const override {
    const auto weight_of = [](const Parameter* parameter) {
      return parameter != nullptr ? parameter->weight : Weight{};
    };
    ops::AttentionLayer layer = layer_;
    if (rope_) layer.rotation = inputs.rotations[*rope_];
    layer.q_norm = weight_of(q_norm_);
    layer.k_norm = weight_of(k_norm_);
    layer.sinks = weight_of(sinks_);
    const Var projected = (*qkv_)(context, x);
    if (sharing_ == Sharing::Uses)
      return (*output_)(context, ops::shared_attention(context, projected, carried[shared_slot_], layer, inputs.batch));
    const auto [out, keys_values] = attend_(context, projected, layer, inputs.batch);
    if (sharing_ == Sharing::Provides) carried[shared_slot_] = context.make_lasting(keys_values);
    return (*output_)(context, out);
  }

 private:
  void declare_cache(Decoder& model, const GroupedSettings& settings, int64_t width) {
    const std::string& name = settings.shared.name;
    if (sharing_ != Sharing::None) {
      shared_slot_ =
          model.declare_carried(name, width, sharing_ == Sharing::Uses ? Decoder::Use::Reads : Decoder::Use::Writes);
    }
    const ops::AttentionShape& shape = settings.shape;
    layer_.state =
        model.declare_state(MixerState::per_token(width, shape.head_dim, settings.rope.effective_window(shape.window)),
                            sharing_ != Sharing::None ? name : "");
  }

  ops::AttentionLayer layer_;  // without its tensors
  Sharing sharing_;
  size_t shared_slot_ = 0;
  std::optional<size_t> rope_;
  decltype(&ops::self_attention) attend_;
  const Parameter *q_norm_ = nullptr, *k_norm_ = nullptr, *sinks_ = nullptr;
  const Linear *qkv_, *output_;
};

Rope read_rotation(const Config& config, int64_t head_dim, Rotation rotation) {
  if (rotation == Rotation::None)
    return {.scaling = config, .type = "default", .context = config.size("max_position_embeddings", 2048)};
  if (rotation == Rotation::MayBePartial) return read_rope(config, read_rotated_dims(config, head_dim));
  refuse_partial_rotation(config);
  return read_rope(config, head_dim);
}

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
  const bool bias = config.flag("attention_bias", false);
  return {.shape = shape,
          .rope = read_rotation(config, shape.head_dim, rotation),
          .qkv_bias = bias,
          .output_bias = bias,
          .norm = read_norm(config)};
}

Maker<TokenMixer> grouped_attention(const GroupedSettings& settings) {
  return
      [settings](Decoder& model, size_t layer) { return std::make_unique<GroupedAttention>(model, layer, settings); };
}

}  // namespace ferrule
