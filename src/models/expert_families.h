#pragma once

#include "nn/model.h"

// The families with experts. Their configs come with the defaults that families.cpp has for them.
namespace ferrule {

std::unique_ptr<Model> make_qwen3_moe(const Config& config, const TensorTest& is_stored);
std::unique_ptr<Model> make_minimax_m2(const Config& config, const TensorTest& is_stored);
std::unique_ptr<Model> make_deepseek_v3(const Config& config, const TensorTest& is_stored);
std::unique_ptr<Model> make_deepseek_v32(const Config& config, const TensorTest& is_stored);
std::unique_ptr<Model> make_glm_moe_dsa(const Config& config, const TensorTest& is_stored);

}  // namespace ferrule
