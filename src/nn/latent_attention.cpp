#include "nn/latent_attention.h"

#include <cmath>

#include "core/error.h"
#include "nn/indexer.h"
#include "ops/norm.h"

namespace ferrule {
namespace {

constexpr int64_t kMaxRotatedDims = 256;
// Of the norms on the low-rank queries and keys, whatever rms_norm_eps says.
constexpr float kLowRankEps = 1e-6F;

const Parameter* declare_heads(Model& model, const std::string& module, int64_t heads, int64_t outputs,
                               int64_t inputs) {
  return model.declare({.slices = {{module + ".weight", heads * outputs}}, .width = inputs, .stack = {heads}});
}

class LatentAttention final : public TokenMixer {
 public:
  LatentAttention(Decoder& model, size_t layer, const LatentSettings& settings, const Sparsity& sparsity,
                  const StoredForm& stored)
      : shape_(settings.shape), chosen_keys_(sparsity.chosen_keys), rope_(model.declare_rope(settings.rope)) {
    const std::string prefix = layer_prefix(layer) + "self_attn.";
    const int64_t hidden = model.hidden_size();
    const int64_t rank = settings.query_rank;
    const int64_t cached = shape_.latent + shape_.rotated;
    state_ = model.declare_state(MixerState::per_token(cached));
    if (rank > 0) {
      low_queries_ = model.declare_linear({{prefix + "q_a_proj", rank}}, hidden, {.bias = settings.bias});
      query_norm_ = model.declare_norm(prefix + "q_a_layernorm", rank);
    }
    queries_ = model.declare_linear(
        {{prefix + (rank > 0 ? "q_b_proj" : "q_proj"), shape_.heads * (shape_.plain + shape_.rotated)}},
        rank > 0 ? rank : hidden);
    low_keys_ = model.declare_linear({{prefix + "kv_a_proj_with_mqa", cached}}, hidden, {.bias = settings.bias});
    key_norm_ = model.declare_norm(prefix + "kv_a_layernorm", shape_.latent);

    // MLX cuts kv_b_proj in two and transposes one half, which cannot be undone once it is quantized.
    const bool apart = stored.has_tensor(prefix + "embed_q.weight");
    expansion_ = model.declare_linear({{prefix + "kv_b_proj", shape_.heads * (shape_.plain + shape_.value)}},
                                      shape_.latent, {.kind = LinearTraits::Kind::Minor, .weightless = apart});
    if (apart) {
      transposed_keys_ = declare_heads(model, prefix + "embed_q", shape_.heads, shape_.latent, shape_.plain);
      values_ = declare_heads(model, prefix + "unembed_out", shape_.heads, shape_.value, shape_.latent);
    }
    output_ = model.declare_linear({{prefix + "o_proj", hidden}}, shape_.heads * shape_.value, {.bias = settings.bias});
    if (sparsity.indexer) indexer_.emplace(model, prefix + "indexer.", *sparsity.indexer, rank);
    if (chosen_keys_ > 0) {
      chosen_slot_ = model.declare_carried("chosen keys", chosen_keys_,
                                           indexer_ ? Decoder::Use::Writes : Decoder::Use::Reads, DType::I32);
    }
  }

  Var operator()(Context& context, const Var& x, const PassInputs& inputs, Bundle& carried) const override {
    // Only a backward step looks at an earlier choice again, so otherwise its memory serves for this one.
    if (indexer_ && (!carried[chosen_slot_].value || context.computes_gradients()))
      carried[chosen_slot_] = {ops::room_for_chosen_keys(context, inputs.batch, chosen_keys_)};
    const Tensor chosen = chosen_keys_ > 0 ? carried[chosen_slot_].value : Tensor{};
    const Tensor& rotation = inputs.rotations[rope_];
    const Var low =
        low_queries_ == nullptr
            ? x
            : ops::add_rms_norm(context, (*low_queries_)(context, x), {}, query_norm_->weight, kLowRankEps).normed;
    const Var queries = (*queries_)(context, low);
    const Var low_keys = (*low_keys_)(context, x);
    if (indexer_) indexer_->choose(context, x.value, low.value, rotation, inputs.batch, chosen);

    ops::LatentWeights weights{.norm = key_norm_->weight, .eps = kLowRankEps, .expansion = expansion_->weights()};
    if (values_ != nullptr) {
      weights.transposed_keys = transposed_keys_->weight;
      weights.values = values_->weight;
    }
    return (*output_)(context, ops::latent_attention(context, queries, low_keys, shape_, weights, rotation,
                                                     inputs.batch, state_, chosen));
  }

 private:
  ops::LatentShape shape_;
  int64_t chosen_keys_;
  size_t chosen_slot_ = 0;
  size_t rope_;
  size_t state_;
  const Parameter *query_norm_ = nullptr, *key_norm_, *transposed_keys_ = nullptr, *values_ = nullptr;
  const Linear *low_queries_ = nullptr, *queries_, *low_keys_, *expansion_, *output_;
  std::optional<Indexer> indexer_;
};

}  // namespace

LatentSettings read_latent_settings(const Config& config) {
  ops::LatentShape shape{.heads = config.size_up_to("num_attention_heads", 4096),
                         .plain = config.size_up_to("qk_nope_head_dim", kernel::kMaxLatentWidth),
                         .rotated = config.size_up_to("qk_rope_head_dim", kMaxRotatedDims),
                         .value = config.size_up_to("v_head_dim", kernel::kMaxLatentWidth),
                         .interleaved = config.flag("rope_interleave", true)};
  if (shape.rotated % 2 != 0) config.refuse("qk_rope_head_dim", "but must be even");
  shape.latent = config.size_up_to("kv_lora_rank", kernel::kMaxLatentWidth - shape.rotated);
  refuse_partial_rotation(config);
  const Rope rope = read_rope(config, shape.rotated);
  shape.scale = static_cast<float>(rope.score_gain / std::sqrt(static_cast<double>(shape.plain + shape.rotated)));
  return {rope, shape, config.has("q_lora_rank") ? config.size("q_lora_rank") : 0,
          config.flag("attention_bias", false)};
}

Maker<TokenMixer> latent_attention(const LatentSettings& settings, const Sparsity& sparsity, const StoredForm& stored) {
  return [=](Decoder& model, size_t layer) {
    return std::make_unique<LatentAttention>(model, layer, settings, sparsity, stored);
  };
}

}  // namespace ferrule
