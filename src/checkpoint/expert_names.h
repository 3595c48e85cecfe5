#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// An adapter is read without its model, so the parts of a mixture of experts are known there by their names alone.
namespace ferrule {

enum class ExpertMatrix : uint8_t { Gate, Up, Down };

// A module such as "model.layers.0.mlp.switch_mlp.up_proj", which stacks all experts as MLX does, or such as
// "model.layers.0.block_sparse_moe.experts.7.w3".
struct ExpertModule {
  std::string block;  // "model.layers.0.mlp"
  ExpertMatrix matrix = ExpertMatrix::Gate;
  std::optional<int64_t> expert;
  bool interleaved = false;  // see ExpertLayout

  static std::optional<ExpertModule> parse(std::string_view module);
  // Also knows gpt-oss's "mlp.experts.down_proj", which outside MLX's files is the name of a fused parameter.
  static std::optional<ExpertModule> parse_mlx(std::string_view module);

  // The parameter that transformers holds it in, which has each expert's gate, if there is one, and its up.
  std::string fused() const;
  int64_t fused_parts() const;
  int64_t fused_part() const { return matrix == ExpertMatrix::Up ? fused_parts() - 1 : 0; }
};

// Whether the experts of a block such as "model.layers.0.mlp" have a gate. Those of Nemotron-H's "mixer" have none.
bool has_gated_experts(std::string_view block);
// "gate_up_proj", "up_proj" or "down_proj".
const char* fused_leaf(ExpertMatrix matrix, bool gated);

// Transformers 5 renamed "block_sparse_moe" to "mlp", except in the blocks that call their router "router". There it
// dropped the ".layer" after that name.
bool keeps_block_name(std::string_view module);
std::string transformers_name(std::string module, bool keeps_block);

// These take transformers' names. A router is a parameter there; Gemma 4's "router.proj" is an ordinary module.
bool is_router(std::string_view module);
bool is_fused_experts(std::string_view module);
bool is_latent_expansion(std::string_view module);

// PEFT's rule for a list of targets.
bool is_target(std::string_view module, std::string_view target);

}  // namespace ferrule
