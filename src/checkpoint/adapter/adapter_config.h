#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/stored_names.h"

namespace ferrule {

constexpr const char* kEmbeddingModule = "model.embed_tokens";
constexpr const char* kHeadModule = "lm_head";

// Whether it is one of the two modules that have a row for each token.
inline bool is_table(std::string_view module) { return module == kEmbeddingModule || module == kHeadModule; }

// PEFT's adapter_config.json, for LoRA. Modules are named as in transformers: "model.layers.0.mlp.up_proj".
struct AdapterConfig {
  std::string base_model;
  int64_t rank = 8;
  double alpha = 8;
  double dropout = 0;
  bool rslora = false;
  // Endings of module names. Empty where the file has a regular expression or "all-linear", which `kept` then holds.
  std::vector<std::string> target_modules;
  // Endings of the names of routers' weights and fused experts, which are no linear modules in transformers.
  std::vector<std::string> target_parameters;
  // Exceptions to `rank` and `alpha`: the first regular expression that matches the end of a module's name applies.
  std::vector<std::pair<std::string, int64_t>> rank_pattern;
  std::vector<std::pair<std::string, double>> alpha_pattern;
  // Other settings that were read and are written back, such as layers_to_transform, as JSON text.
  std::vector<std::pair<std::string, std::string>> kept;
  // Endings of the names of modules that are trained whole.
  std::vector<std::string> modules_to_save;
  // PEFT's trainable_token_indices: the tokens whose rows the adapter replaces.
  std::vector<int32_t> embedding_tokens;
  std::vector<int32_t> head_tokens;
  // PEFT's ensure_weight_tying: a tied head follows the embedding's LoRA, or its trained copy.
  bool ties_tables = false;

  // Whether the head of a model with tied weights takes the embedding's token rows.
  bool ties_token_rows() const {
    return !embedding_tokens.empty() && (head_tokens.empty() || head_tokens == embedding_tokens);
  }
  // Whether one of the two lists names the module, as PEFT would read it.
  bool targets(std::string_view module) const;
  int64_t rank_for(std::string_view module) const;
  // What multiplies B A x in that module. Throws InputError if `stored_rank` is not the rank that the config gives it.
  double scale_for(std::string_view module, int64_t stored_rank) const;

  // Refuses, by name, any setting that would change the result and that Ferrule lacks.
  static AdapterConfig read(const std::filesystem::path& path);
  // For a model whose modules PEFT knows by these names.
  void write(const std::filesystem::path& path, const StoredNames& names = {}) const;
  // Gives modules_to_save the declared names in place of these. It, unlike the targets, cannot be told from the
  // tensors.
  void rename_saved_modules(const StoredNames& names);
};

// A key for rank_pattern or alpha_pattern that matches this name alone.
std::string exact_pattern(std::string_view name);

}  // namespace ferrule
