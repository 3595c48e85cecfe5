// IBM's Granite: a Llama with four constant multipliers, dense or with experts in every layer.

#include <array>
#include <nlohmann/json.hpp>

#include "models/family.h"
#include "nn/mixture.h"
#include "nn/mlp.h"

namespace ferrule {
namespace {

float multiplier(const Config& config, const char* key) { return static_cast<float>(config.positive(key)); }

std::unique_ptr<Model> make(const Config& config, const StoredForm& stored, const Maker<FeedForward>& feed_forward) {
  const NormSettings norm = read_norm(config);
  GroupedSettings attention = read_grouped_attention(config);
  attention.shape.scale = multiplier(config, "attention_multiplier");
  const auto layer = [&](size_t) {
    return pre_norm_layer({norm, multiplier(config, "residual_multiplier")}, grouped_attention(attention),
                          feed_forward);
  };
  return make_decoder(config, stored,
                      {.embedding_scale = multiplier(config, "embedding_multiplier"),
                       .layer = layer,
                       .head = {.norm = norm, .logit_scale = 1 / multiplier(config, "logits_scaling")}});
}

std::unique_ptr<Model> make_dense(const Config& config, const StoredForm& stored) {
  return make(config, stored, mlp({config.size("intermediate_size"), config.flag("mlp_bias", false)}));
}

std::unique_ptr<Model> make_sparse(const Config& config, const StoredForm& stored) {
  MixtureSettings experts = read_mixture(config, "num_local_experts", "intermediate_size");
  experts.rule.normalize = true;  // the same as a softmax over the chosen logits
  experts.names = {.block = "block_sparse_moe",
                   .stored_block = "block_sparse_moe",
                   .router = "router",
                   .stored_router = "router.layer",
                   .experts = {.fused_gate_up = "input_linear.weight", .fused_down = "output_linear.weight"}};
  return make(config, stored, mixture(experts));
}

void spell_out(const Config& config, Json& written) {
  const GroupedSettings attention = read_grouped_attention(config);
  if (attention.shape.head_dim * attention.shape.heads != config.size("hidden_size"))
    config.refuse("head_dim", "which mlx-lm lacks for Granite; use --format hf");
  spell_out_attention_for_mlx(config, attention, written);
}

constexpr std::array kFamilies = {
    Family{.model_type = "granite",
           .make = make_dense,
           .defaults = R"({"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
               "logits_scaling": 1, "attention_bias": false, "mlp_bias": false})",
           .spell_out_for_mlx = spell_out},
    Family{.model_type = "granitemoe",
           .make = make_sparse,
           .defaults = R"({"embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
               "logits_scaling": 1, "attention_bias": false, "num_local_experts": 8, "num_experts_per_tok": 2})",
           .spell_out_for_mlx = spell_out}};

}  // namespace

std::span<const Family> granite_families() { return kFamilies; }

}  // namespace ferrule
