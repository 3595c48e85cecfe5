#pragma once

#include "models/family.h"
#include "nn/mixture.h"

// For the families that took over DeepSeek-V3's network, or its experts.
namespace ferrule {

// A sigmoid router with a choice bias and groups, and shared experts.
MixtureSettings read_deepseek_experts(const Config& config);
// Which layers have experts, by mlp_layer_types or first_k_dense_replace.
std::vector<bool> read_sparse_layers(const Config& config);

std::unique_ptr<Model> make_deepseek_v3(const Config& config, const StoredForm& stored);
void spell_out_deepseek(const Config& config, Json& written);

}  // namespace ferrule
