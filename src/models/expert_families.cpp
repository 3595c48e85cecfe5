#include "models/expert_families.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "nn/grouped_attention.h"
#include "nn/indexer.h"
#include "nn/latent_attention.h"
#include "nn/mixture.h"
#include "nn/mlp.h"

namespace ferrule {
namespace {

// For settings of the makers' own code that have one value in every release.
void require_setting(const Config& config, const char* key, const Json& only) {
  if (config.has(key) && config.json()[key] != only)
    config.refuse(key, "but only " + json_text(only) + " is supported");
}

// A list may be longer than the model, so that a config can be cut by num_hidden_layers alone.
std::vector<bool> layers_of_type(const Config& config, const char* key, const std::vector<std::string>& types,
                                 std::string_view wanted, std::string_view other) {
  if (types.size() < read_layer_count(config)) config.refuse(key, "but must have num_hidden_layers entries");
  std::vector<bool> layers;
  for (const std::string& type : types) {
    if (type != wanted && type != other)
      config.refuse(key, format_text("but only {} and {} are supported", wanted, other));
    layers.push_back(type == wanted);
  }
  return layers;
}

std::vector<bool> read_sparse_layers(const Config& config) {
  if (config.has("mlp_layer_types"))
    return layers_of_type(config, "mlp_layer_types", config.texts("mlp_layer_types"), "sparse", "dense");
  const size_t layers = read_layer_count(config);
  std::vector<bool> sparse(std::min(layers, static_cast<size_t>(config.count("first_k_dense_replace"))), false);
  sparse.resize(layers, true);
  return sparse;
}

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

MixtureSettings read_deepseek_mixture(const Config& config) {
  require_setting(config, "scoring_func", "sigmoid");
  require_setting(config, "topk_method", "noaux_tc");
  require_setting(config, "moe_layer_freq", 1);
  require_setting(config, "mlp_bias", false);
  MixtureSettings mixture = read_mixture(config, "n_routed_experts", "moe_intermediate_size");
  read_expert_groups(config, mixture);
  mixture.rule.sigmoid = true;
  mixture.rule.normalize = config.flag("norm_topk_prob", false);
  mixture.rule.scale = static_cast<float>(config.number("routed_scaling_factor"));
  mixture.shared_inner = config.count("n_shared_experts", 0) * mixture.inner;
  if (mixture.shared_inner > int64_t{1} << 30) config.refuse("n_shared_experts", "which makes the shared MLP too wide");
  mixture.choice_bias = "gate.e_score_correction_bias";
  return mixture;
}

std::unique_ptr<FeedForward> make_feed_forward(Model& model, const Config& config, size_t layer,
                                               const MixtureSettings& mixture, bool sparse) {
  if (sparse) return std::make_unique<Mixture>(model, layer, mixture);
  return make_mlp(model, layer_prefix(layer) + "mlp.", config.size("intermediate_size"));
}

std::unique_ptr<Model> make_latent_decoder(const Config& config, const LatentSettings& settings,
                                           const std::function<Sparsity(size_t)>& sparsity,
                                           const TensorTest& is_stored) {
  const MixtureSettings mixture = read_deepseek_mixture(config);
  const std::vector<bool> sparse = read_sparse_layers(config);
  return make_decoder(config, settings.decoder, [&](Model& model, size_t layer) {
    return LayerParts{make_latent_attention(model, layer, settings, sparsity(layer), is_stored),
                      make_feed_forward(model, config, layer, mixture, sparse[layer])};
  });
}

std::unique_ptr<Model> make_indexed_decoder(const Config& config, const std::vector<bool>& indexed, bool interleaved,
                                            const TensorTest& is_stored) {
  require_setting(config, "rope_interleave", true);
  const LatentSettings settings = read_latent_settings(config);
  if (settings.query_rank == 0) config.refuse("q_lora_rank", "but the indexer needs it");
  const ops::IndexerShape indexer = read_indexer(config, settings.shape.rotated, interleaved);
  const int64_t chosen = config.size("index_topk");
  if (chosen > kernel::kMaxChosenKeys)
    config.refuse("index_topk", format_text("but at most {} is supported", kernel::kMaxChosenKeys));
  const auto sparsity = [&](size_t layer) {
    return Sparsity{chosen, indexed[layer] ? std::optional(indexer) : std::nullopt};
  };
  return make_latent_decoder(config, settings, sparsity, is_stored);
}

}  // namespace

std::unique_ptr<Model> make_qwen3_moe(const Config& config, const TensorTest& /*is_stored*/) {
  const bool bias = config.flag("attention_bias", false);
  const GroupedTraits traits{.qkv_bias = bias,
                             .output_bias = bias,
                             .qk_norm = GroupedTraits::QkNorm::PerHead,
                             .window = config.flag("use_sliding_window", false) ? read_sliding_window(config) : 0};
  const DecoderSettings settings = read_grouped_settings(config, traits);
  MixtureSettings mixture = read_mixture(config, config.has("num_local_experts") ? "num_local_experts" : "num_experts",
                                         "moe_intermediate_size");
  mixture.rule.normalize = config.flag("norm_topk_prob", false);
  const auto step = static_cast<size_t>(config.size("decoder_sparse_step", 1));
  const std::vector<int32_t> dense = config.ids("mlp_only_layers");
  return make_decoder(config, settings, [&](Model& model, size_t layer) {
    const bool sparse = (layer + 1) % step == 0 && std::ranges::count(dense, static_cast<int32_t>(layer)) == 0;
    return LayerParts{make_grouped_attention(model, layer, settings, traits),
                      make_feed_forward(model, config, layer, mixture, sparse)};
  });
}

std::unique_ptr<Model> make_minimax_m2(const Config& config, const TensorTest& /*is_stored*/) {
  require_setting(config, "use_qk_norm", true);
  require_setting(config, "qk_norm_type", "per_layer");
  require_setting(config, "use_routing_bias", true);
  require_setting(config, "scoring_func", "sigmoid");
  require_setting(config, "shared_intermediate_size", 0);
  require_setting(config, "sliding_window", nullptr);
  if (!std::ranges::all_of(config.ids("attn_type_list"), [](int32_t type) { return type == 1; }))
    config.refuse("attn_type_list", "but only 1, which is full attention, is supported");
  const GroupedTraits traits{.head_dim = 128, .qk_norm = GroupedTraits::QkNorm::Whole};
  const DecoderSettings settings = read_grouped_settings(config, traits);
  MixtureSettings mixture = read_mixture(config, "num_local_experts", "intermediate_size");
  mixture.rule.sigmoid = mixture.rule.normalize = true;
  mixture.stored_as = "block_sparse_moe";
  mixture.choice_bias = "e_score_correction_bias";
  return make_decoder(config, settings, [&](Model& model, size_t layer) {
    return LayerParts{make_grouped_attention(model, layer, settings, traits),
                      std::make_unique<Mixture>(model, layer, mixture)};
  });
}

std::unique_ptr<Model> make_deepseek_v3(const Config& config, const TensorTest& is_stored) {
  return make_latent_decoder(config, read_latent_settings(config), [](size_t) { return Sparsity{}; }, is_stored);
}

std::unique_ptr<Model> make_deepseek_v32(const Config& config, const TensorTest& is_stored) {
  return make_indexed_decoder(config, std::vector<bool>(read_layer_count(config), true), false, is_stored);
}

std::unique_ptr<Model> make_glm_moe_dsa(const Config& config, const TensorTest& is_stored) {
  return make_indexed_decoder(config, read_indexed_layers(config), true, is_stored);
}

}  // namespace ferrule
