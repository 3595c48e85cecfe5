#include "models/chronos/attention.h"

#include "ops/norm.h"

namespace ferrule::chronos {

using ops::Term;

Attention::Attention(Model& model, size_t layer, const Settings& settings, int64_t passes)
    : shape_(settings.attention), eps_(settings.eps), first_state_(model.states().size()) {
  const std::string prefix = layer_prefix(layer) + "self_attn.";
  const int64_t hidden = model.hidden_size();
  const auto [heads, kv_heads, head_dim, window, scale] = shape_;
  const bool is_latent = settings.latent > 0 && layer % 2 == 0;
  if (is_latent) shape_.window = 0;
  for (int64_t pass = 0; pass < passes; ++pass)
    model.declare_state(
        MixerState::per_token(2 * kv_heads * head_dim, head_dim, settings.rope.effective_window(shape_.window)));
  if (is_latent) {
    rotated_ = 2 * std::ssize(settings.latent_frequencies[0]);
    const int64_t plain = head_dim - rotated_;
    queries_ = model.declare_linear(
        {{prefix + "q_nope_proj", heads * plain}, {prefix + "q_rope_proj", heads * rotated_}}, hidden);
    query_norm_ = model.declare_norm(prefix + "q_nope_norm", plain);
    rotated_norm_ = model.declare_norm(prefix + "q_rope_norm", rotated_);
    latent_ = model.declare_linear({{prefix + "kv_down_proj", settings.latent}}, hidden);
    key_norm_ = model.declare_norm(prefix + "kv_down_norm", settings.latent);
    keys_ = model.declare_linear({{prefix + "k_nope_proj", kv_heads * plain},
                                  {prefix + "k_rope_proj", kv_heads * rotated_},
                                  {prefix + "v_proj", kv_heads * head_dim}},
                                 settings.latent);
  } else {
    queries_ = model.declare_linear({{prefix + "q_proj", heads * head_dim}}, hidden);
    query_norm_ = model.declare_norm(prefix + "q_norm", head_dim);
    key_norm_ = model.declare_norm(prefix + "k_norm", head_dim);
    keys_ = model.declare_linear({{prefix + "k_proj", kv_heads * head_dim}, {prefix + "v_proj", kv_heads * head_dim}},
                                 hidden);
  }
  output_ = model.declare_linear({{prefix + "o_proj", hidden}}, heads * head_dim);
}

// Each run of the norm's width by itself.
Term Attention::normed(const Term& x, const Parameter* norm) const {
  const Term runs = x.reshaped(x.rows() * x.cols() / norm->cols(), norm->cols());
  return Term{x.context, ops::add_rms_norm(*x.context, runs.var, {}, norm->weight, eps_).normed}.reshaped(x.rows(),
                                                                                                          x.cols());
}

// Each head is [plain | rotated].
Term Attention::latent_heads(const Term& plain, const Term& rotated, const Positions& positions) const {
  const int64_t all_heads = rotated.rows() * rotated.cols() / rotated_;
  const auto turned = [&](const Tensor& rotation) {
    return Term{plain.context, ops::rotate_heads(*plain.context, rotated.var, rotation)}.reshaped(all_heads, rotated_);
  };
  const auto& [first, second] = positions.latent_rotations;
  const Term front = plain.reshaped(all_heads, shape_.head_dim - rotated_);
  const int64_t half = rotated_ / 2;
  const Term heads =
      first == second
          ? ops::join_columns({front, turned(first)})
          : ops::join_columns({front, turned(first).col_range(0, half), turned(second).col_range(half, half)});
  return heads.reshaped(plain.rows(), plain.cols() + rotated.cols());
}

Attention::Keys Attention::keys(Context& context, const Var& x, const Positions& positions) const {
  const int64_t width = shape_.kv_heads * shape_.head_dim;
  const Var source = latent_ != nullptr ? normed({&context, (*latent_)(context, x)}, key_norm_).var : x;
  const Term both{&context, (*keys_)(context, source)};
  const Var values = both.col_range(width, width).var;
  if (latent_ == nullptr)
    return {ops::rotate_heads(context, normed(both.col_range(0, width), key_norm_).var, positions.rotation), values};
  const int64_t plain = width - shape_.kv_heads * rotated_;
  return {latent_heads(both.col_range(0, plain), both.col_range(plain, width - plain), positions).var, values};
}

Var Attention::operator()(Context& context, const Var& x, const Keys& keys, const Positions& positions,
                          int64_t pass) const {
  const Term raw{&context, (*queries_)(context, x)};
  const int64_t plain = raw.cols() - shape_.heads * rotated_;
  const Var queries = latent_ == nullptr
                          ? ops::rotate_heads(context, normed(raw, query_norm_).var, positions.rotation)
                          : latent_heads(normed(raw.col_range(0, plain), query_norm_),
                                         normed(raw.col_range(plain, raw.cols() - plain), rotated_norm_), positions)
                                .var;
  return (*output_)(
      context, ops::attention(context, queries, keys.keys, keys.values, shape_, positions.batch, first_state_ + pass));
}

}  // namespace ferrule::chronos
