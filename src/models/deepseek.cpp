// DeepSeek-V3, with latent attention and experts. V3.2 and GLM-5 add an indexer that picks the keys to attend to.

#include "models/deepseek.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "nn/indexer.h"
#include "nn/latent_attention.h"
#include "nn/mixture.h"
#include "nn/mlp.h"

namespace ferrule {
namespace {

// The layers that have an indexer of their own.
std::vector<bool> read_indexed_layers(const Config& config) {
  const char* key = config.has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  std::vector<bool> indexed;
  if (!config.has(key)) {
    key = "index_skip_topk_offset";
    const int64_t period = std::max<int64_t>(1, config.count("index_topk_freq", 1));
    const int64_t offset = config.count(key, 2);
    for (int64_t layer = 0; std::cmp_less(layer, read_layer_count(config)); ++layer)
      indexed.push_back(std::max<int64_t>(layer - offset + 1, 0) % period == 0);
  } else if (config.json()[key].is_string()) {
    std::vector<std::string> letters;
    for (const char letter : config.text(key)) letters.emplace_back(1, letter);
    indexed = layers_of_type(config, key, letters, "F", "S");
  } else {
    indexed = layers_of_type(config, key, config.texts(key), "full", "shared");
  }
  if (!indexed.front()) config.refuse(key, "but the first layer has no indexer before it to share");
  return indexed;
}

std::unique_ptr<Model> make_latent(const Config& config, const StoredForm& stored, const LatentSettings& attention,
                                   const std::function<Sparsity(size_t)>& sparsity) {
  const NormSettings norm = read_norm(config);
  const MixtureSettings experts = read_deepseek_experts(config);
  const std::vector<bool> sparse = read_sparse_layers(config);
  const auto layer = [&](size_t index) {
    return pre_norm_layer({norm}, latent_attention(attention, sparsity(index), stored),
                          sparse[index] ? mixture(experts) : mlp({config.size("intermediate_size")}));
  };
  return make_decoder(config, stored, {.layer = layer, .head = {norm}});
}

std::unique_ptr<Model> make_indexed(const Config& config, const StoredForm& stored, const std::vector<bool>& indexed,
                                    bool interleaved) {
  config.require("rope_interleave", "true");
  const LatentSettings attention = read_latent_settings(config);
  if (attention.query_rank == 0) config.refuse("q_lora_rank", "but the indexer needs it");
  const ops::IndexerShape indexer = read_indexer(config, attention.shape.rotated, interleaved);
  const int64_t chosen = config.size_up_to("index_topk", kernel::kMaxChosenKeys);
  return make_latent(config, stored, attention, [&](size_t layer) {
    return Sparsity{chosen, indexed[layer] ? std::optional(indexer) : std::nullopt};
  });
}

std::unique_ptr<Model> make_v32(const Config& config, const StoredForm& stored) {
  return make_indexed(config, stored, std::vector<bool>(read_layer_count(config), true), false);
}

std::unique_ptr<Model> make_glm(const Config& config, const StoredForm& stored) {
  return make_indexed(config, stored, read_indexed_layers(config), true);
}

void spell_out_glm(const Config& config, Json& written) {
  spell_out_deepseek(config, written);
  written["rope_parameters"] = written.value("rope_scaling", Json{{"rope_type", "default"}});
  written["rope_parameters"]["rope_theta"] = read_latent_settings(config).rope.theta;
  std::vector<bool> indexed = read_indexed_layers(config);
  indexed.resize(read_layer_count(config));
  if (std::ranges::count(indexed, false) > 0)
    notice("Some layers share an indexer, which Ferrule reads but mlx-lm 0.32 does not");
}

constexpr std::array kFamilies = {
    Family{.model_type = "deepseek_v3",
           .make = make_deepseek_v3,
           .defaults = R"({"max_position_embeddings": 4096, "q_lora_rank": 1536, "n_group": 8, "topk_group": 4,
               "n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8, "norm_topk_prob": true,
               "routed_scaling_factor": 2.5})",
           .spell_out_for_mlx = spell_out_deepseek},
    Family{.model_type = "deepseek_v32",
           .make = make_v32,
           .defaults = R"({"max_position_embeddings": 163840, "q_lora_rank": 1536, "n_group": 8, "topk_group": 4,
               "n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8, "norm_topk_prob": true,
               "routed_scaling_factor": 2.5, "index_topk": 2048})",
           .spell_out_for_mlx = spell_out_deepseek},
    Family{.model_type = "glm_moe_dsa",
           .make = make_glm,
           .defaults = R"({"max_position_embeddings": 202752, "q_lora_rank": 2048, "n_group": 1, "topk_group": 1,
               "n_shared_experts": 1, "first_k_dense_replace": 3, "num_experts_per_tok": 8, "norm_topk_prob": true,
               "routed_scaling_factor": 2.5, "index_topk": 2048, "rms_norm_eps": 1e-5, "attention_bias": false,
               "topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1})",
           .spell_out_for_mlx = spell_out_glm}};

}  // namespace

std::vector<bool> read_sparse_layers(const Config& config) {
  if (config.has("mlp_layer_types"))
    return layers_of_type(config, "mlp_layer_types", config.texts("mlp_layer_types"), "sparse", "dense");
  const size_t layers = read_layer_count(config);
  std::vector<bool> sparse(std::min(layers, static_cast<size_t>(config.count("first_k_dense_replace"))), false);
  sparse.resize(layers, true);
  return sparse;
}

MixtureSettings read_deepseek_experts(const Config& config) {
  config.require("scoring_func", R"("sigmoid")");
  config.require("topk_method", R"("noaux_tc")");
  config.require("moe_layer_freq", "1");
  config.require("mlp_bias", "false");
  MixtureSettings experts = read_mixture(config, "n_routed_experts", "moe_intermediate_size");
  read_expert_groups(config, experts);
  experts.rule.sigmoid = true;
  experts.rule.normalize = config.flag("norm_topk_prob", false);
  experts.rule.scale = static_cast<float>(config.number("routed_scaling_factor"));
  experts.shared_inner = config.count("n_shared_experts", 0) * experts.inner;
  if (experts.shared_inner > int64_t{1} << 30) config.refuse("n_shared_experts", "which makes the shared MLP too wide");
  experts.names.choice_bias = "gate.e_score_correction_bias";
  return experts;
}

std::unique_ptr<Model> make_deepseek_v3(const Config& config, const StoredForm& stored) {
  return make_latent(config, stored, read_latent_settings(config), [](size_t) { return Sparsity{}; });
}

void spell_out_deepseek(const Config& config, Json& written) {
  constexpr std::string_view kMlxLacksIt = "which mlx-lm would ignore; use --format hf";
  spell_out_rope_for_mlx(config, read_latent_settings(config).rope, written);
  if (!config.flag("rope_interleave", true)) config.refuse("rope_interleave", kMlxLacksIt);
  if (const std::vector<std::string> types = config.texts("mlp_layer_types"); !types.empty()) {
    if (!std::ranges::is_sorted(types)) config.refuse("mlp_layer_types", kMlxLacksIt);
    written["first_k_dense_replace"] = std::ranges::count(types, "dense");
  }
  for (const char* key : {"n_group", "topk_group"}) written[key] = config.size(key, 1);
  if (config.count("n_shared_experts", 0) == 0) written["n_shared_experts"] = nullptr;
  written["num_key_value_heads"] = config.size("num_attention_heads");
}

std::span<const Family> deepseek_families() { return kFamilies; }

}  // namespace ferrule
