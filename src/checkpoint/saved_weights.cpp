#include "checkpoint/saved_weights.h"

#include <algorithm>

namespace ferrule {
namespace {

constexpr std::string_view kTokenRows = ".token_adapter.trainable_tokens_delta";

bool erase_part(std::string& name, std::string_view part) {
  const size_t start = name.find(part);
  if (start != std::string::npos) name.erase(start, part.size());
  return start != std::string::npos;
}

// Older versions of PEFT match any ending, so that "norm" also picks "input_layernorm".
bool lies_in_saved_module(const std::string& tensor, const AdapterConfig& config) {
  return std::ranges::any_of(config.modules_to_save,
                             [&](const std::string& ending) { return tensor.find(ending + '.') != std::string::npos; });
}

}  // namespace

bool SavedWeights::take(const StoredTensor& tensor, const AdapterConfig& config) {
  if (!tensor.name.starts_with(kPeftPrefix)) return false;
  std::string name = tensor.name.substr(kPeftPrefix.size());
  if (name.ends_with(kTokenRows)) {
    name.resize(name.size() - kTokenRows.size());
    if (!is_table(name)) return false;
    token_rows[name] = &tensor;
  } else {
    const bool is_original = erase_part(name, ".original_module");
    for (const char* wrapper : {".modules_to_save.default", ".modules_to_save", ".token_adapter", ".base_layer"})
      erase_part(name, wrapper);
    const bool is_saved = lies_in_saved_module(name, config);
    if (is_saved && !is_original) {
      trained[name] = &tensor;
    } else if (name.ends_with(".weight") && is_table(name.substr(0, name.rfind('.')))) {
      frozen[name] = &tensor;
    } else if (!is_saved) {
      return false;
    }
  }
  tensors.push_back(&tensor);
  return true;
}

std::string token_rows_name(const std::string& module) {
  return std::string(kPeftPrefix).append(module).append(kTokenRows);
}

std::string frozen_table_name(const std::string& module, bool has_token_rows, bool has_lora) {
  const char* wrapper = has_lora ? ".base_layer" : has_token_rows ? ".token_adapter.base_layer" : "";
  return std::string(kPeftPrefix).append(module).append(wrapper).append(".weight");
}

std::string stored_for_peft(const StoredNames& names, const std::string& tensor) {
  return std::string(kPeftPrefix) + names.stored(std::string_view(tensor).substr(kPeftPrefix.size()));
}

}  // namespace ferrule
