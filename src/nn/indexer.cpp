#include "nn/indexer.h"

#include "core/error.h"

namespace ferrule {
namespace {

constexpr auto kFrozen = LinearTraits::Kind::Frozen;

}  // namespace

ops::IndexerShape read_indexer(const Config& config, int64_t rotated_dims, bool interleaved) {
  const ops::IndexerShape shape{config.size("index_n_heads"), config.size("index_head_dim"), interleaved};
  if (shape.heads > 4096) config.refuse("index_n_heads", "but at most 4096 are supported");
  if (shape.head_dim < rotated_dims || shape.head_dim > kernel::kMaxLatentWidth)
    config.refuse("index_head_dim", format_text("but must be from qk_rope_head_dim to {}", kernel::kMaxLatentWidth));
  if (config.flag("indexer_rope_interleave", interleaved) != interleaved) {
    config.refuse("indexer_rope_interleave",
                  format_text("but this architecture's indexer rotates {}", interleaved ? "neighbours" : "halves"));
  }
  return shape;
}

Indexer::Indexer(Model& model, const std::string& prefix, const ops::IndexerShape& shape, int64_t query_rank)
    : shape_(shape),
      state_(model.declare_state(MixerState::per_token(shape.head_dim))),
      norm_(model.declare_norm(prefix + "k_norm", shape.head_dim)),
      norm_bias_(model.declare({.role = Parameter::Role::Bias, .slices = {{prefix + "k_norm.bias", shape.head_dim}}})),
      queries_(model.declare_linear({{prefix + "wq_b", shape.heads * shape.head_dim}}, query_rank, {.kind = kFrozen})),
      key_(model.declare_linear({{prefix + "wk", shape.head_dim}}, model.hidden_size(), {.kind = kFrozen})),
      weights_(model.declare_linear({{prefix + "weights_proj", shape.heads}}, model.hidden_size(),
                                    {.kind = kFrozen, .scores = true})) {}

void Indexer::choose(Context& context, const Tensor& x, const Tensor& low_queries, const Tensor& rotation,
                     const Batch& batch, const Tensor& chosen_keys) const {
  // While a sequence is too short for a choice, its keys are still cached for the tokens to come.
  if (!chosen_keys && batch.paged == nullptr) return;
  const Tensor keys = ops::index_keys(context, (*key_)(context, {x}).value, norm_->weight.value,
                                      norm_bias_->weight.value, shape_, rotation, batch, state_);
  if (!chosen_keys) return;
  const Tensor queries = (*queries_)(context, {low_queries}).value;
  const Tensor weights = (*weights_)(context, {x}).value;
  ops::choose_keys(context, queries, weights, keys, shape_, rotation, batch, state_, chosen_keys);
}

}  // namespace ferrule
