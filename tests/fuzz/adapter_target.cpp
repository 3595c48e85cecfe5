// An adapter of PEFT, mlx-lm or pMetal: its config, its tensors, and its fit to a model.

#include <cmath>

#include "checkpoint/adapter/stored_adapter.h"
#include "fuzz/target.h"

namespace ferrule::fuzz {
namespace {

void read(const std::filesystem::path& folder) {
  const StoredAdapter adapter = StoredAdapter::open(folder);
  for (const StoredAdapter::Module& module : adapter.modules()) {
    require(adapter.find(module.name) == &module, "a listed module is found");
    require(module.rank == adapter.config().rank_for(module.name), "a module has the rank that the config gives it");
    require(std::isfinite(static_cast<float>(module.scale)), "a scale is finite");
    std::vector<float> a(static_cast<size_t>(module.a_rows() * module.inputs));
    std::vector<float> b(static_cast<size_t>(module.b_rows() * module.rank));
    adapter.read_a(module, a.data());
    adapter.read_b(module, b.data());
  }
  require(adapter.vocabulary().size_on(1) > 0, "a table has rows");
  const std::vector<StoredAdapter::Projection> projections = {{"model.layers.0.self_attn.q_proj", 4, 6},
                                                              {"model.layers.0.mlp.up_proj", 4, 8},
                                                              {"model.layers.1.mlp.gate", 4, 2},
                                                              {kEmbeddingModule, 5, 4},
                                                              {"model.layers.1.mlp.experts.gate_up_proj", 4, 3, 2},
                                                              {"model.layers.1.mlp.experts.down_proj", 3, 4, 2}};
  adapter.check_fits(projections);
}

constexpr const char* kPeft = R"seed(==> adapter_config.json
{
"r": 2,
"lora_alpha": 4,
"lora_dropout": 0.1,
"use_rslora": true,
"use_dora": false,
"bias": "none",
"task_type": "CAUSAL_LM",
"init_lora_weights": "gaussian",
"base_model_name_or_path": "org/model",
"target_modules": ["q_proj", "up_proj"],
"layers_to_transform": null,
"rank_pattern": {"up_proj": 3},
"alpha_pattern": {"layers\\.[0-9]+\\.self_attn\\.(q|k)_proj": 1.5},
"peft_type": "LORA"}
==> adapter_model.safetensors tensors
base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight F32 2 4
base_model.model.model.layers.0.self_attn.q_proj.lora_B.weight F32 6 2
base_model.model.model.layers.0.mlp.up_proj.lora_A.weight BF16 3 4
base_model.model.model.layers.0.mlp.up_proj.lora_B.weight BF16 8 3
)seed";

constexpr const char* kTables = R"(==> adapter_config.json
{
"r": 2,
"lora_alpha": 4,
"target_modules": ["embed_tokens"],
"modules_to_save": ["norm"],
"trainable_token_indices": {"lm_head": [4, 1]},
"ensure_weight_tying": false,
"peft_type": "LORA"}
==> adapter_model.safetensors tensors
base_model.model.model.embed_tokens.lora_embedding_A F32 2 5
base_model.model.model.embed_tokens.lora_embedding_B F32 4 2
base_model.model.model.embed_tokens.base_layer.weight BF16 5 4
base_model.model.lm_head.token_adapter.trainable_tokens_delta F32 2 4
base_model.model.model.norm.weight F32 4
)";

constexpr const char* kMlx = R"(==> adapter_config.json
{
"model": "org/model",
"fine_tune_type": "lora",
"lora_parameters": {
"dropout": 0.0,
"scale": 20.0,
"rank": 2}}
==> adapters.safetensors tensors
model.layers.0.self_attn.q_proj.lora_a F16 4 2
model.layers.0.self_attn.q_proj.lora_b F16 2 6
)";

constexpr const char* kPmetal = R"(==> adapter_config.json
{
"base_model": "org/model",
"use_rslora": false,
"alpha": 2.0,
"r": 1}
==> lora_weights.safetensors tensors
layers.0.self_attn.q_proj.lora_a F32 1 4
layers.0.self_attn.q_proj.lora_b F32 6 1
layers.0.mlp.up_proj.lora_a F32 1 4
layers.0.mlp.up_proj.lora_b F32 8 1
)";

constexpr const char* kFusedExperts = R"(==> adapter_config.json
{
"r": 2,
"lora_alpha": 4,
"target_parameters": ["gate.weight", "gate_up_proj", "experts.down_proj"],
"peft_type": "LORA"}
==> adapter_model.safetensors tensors
base_model.model.model.layers.1.mlp.gate.lora_A.weight F32 2 4
base_model.model.model.layers.1.mlp.gate.lora_B.weight F32 2 2
base_model.model.model.layers.1.mlp.experts.base_layer.lora_A.weight F32 4 4
base_model.model.model.layers.1.mlp.experts.base_layer.lora_B.weight F32 6 4
base_model.model.model.layers.1.mlp.experts.lora_A.weight F32 4 3
base_model.model.model.layers.1.mlp.experts.lora_B.weight F32 4 4
)";

constexpr const char* kSingleExperts = R"(==> adapter_config.json
{
"r": 2,
"lora_alpha": 4,
"target_modules": ["w3"],
"peft_type": "LORA"}
==> adapter_model.safetensors tensors
base_model.model.model.layers.1.block_sparse_moe.experts.0.w3.lora_A.weight F32 2 4
base_model.model.model.layers.1.block_sparse_moe.experts.0.w3.lora_B.weight F32 3 2
base_model.model.model.layers.1.block_sparse_moe.experts.1.w3.lora_A.weight F32 2 4
base_model.model.model.layers.1.block_sparse_moe.experts.1.w3.lora_B.weight F32 3 2
)";

constexpr const char* kStackedExperts = R"(==> adapter_config.json
{
"lora_parameters": {
"scale": 20.0,
"rank": 1}}
==> adapters.safetensors tensors
model.layers.1.mlp.switch_mlp.gate_proj.lora_a F16 2 1 4
model.layers.1.mlp.switch_mlp.gate_proj.lora_b F16 2 3 1
model.layers.1.mlp.switch_mlp.up_proj.lora_a F16 2 1 4
model.layers.1.mlp.switch_mlp.up_proj.lora_b F16 2 3 1
)";

}  // namespace

Target adapter_target() {
  return {read,
          {kPeft, kTables, kMlx, kPmetal, kFusedExperts, kSingleExperts, kStackedExperts},
          words_in(R"words("all-linear" "exclude_modules" "modules_to_save" "inference_mode" "pissa" "dora" "full" ".*"
            "(.*)*x" "(?R)" ")(" "(*ACCEPT)" lora_magnitude_vector embed_tokens lm_head m I32 U8 adapter_model.bin)words")};
}

}  // namespace ferrule::fuzz
