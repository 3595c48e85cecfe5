#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/adapter/adapter_config.h"
#include "checkpoint/safetensors.h"

namespace ferrule {

constexpr std::string_view kPeftPrefix = "base_model.model.";

// What a PEFT adapter holds beside its LoRA matrices. Tensors are keyed by their names in a model's checkpoint.
struct SavedWeights {
  // The copies that modules_to_save trained.
  std::map<std::string, const StoredTensor*> trained;
  // The embedding and head as training found them, perhaps resized: PEFT's save_embedding_layers.
  std::map<std::string, const StoredTensor*> frozen;
  // Those of trainable_token_indices, by module. They replace the table's rows, although PEFT calls them a delta.
  std::map<std::string, const StoredTensor*> token_rows;
  // All of these, with the twins that PEFT saves under further names.
  std::vector<const StoredTensor*> tensors;

  // False if the tensor is none of these.
  bool take(const StoredTensor& tensor, const AdapterConfig& config);
};

// PEFT's names for the token rows of the embedding or head, and for its frozen table, which depends on what wraps it.
std::string token_rows_name(const std::string& module);
std::string frozen_table_name(const std::string& module, bool has_token_rows, bool has_lora);
// Turns the declared name within the name of a PEFT adapter's tensor into the one that `names` give it.
std::string stored_for_peft(const StoredNames& names, const std::string& tensor);

}  // namespace ferrule
