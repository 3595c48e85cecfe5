#include "placement/replaced_weights.h"

#include <algorithm>
#include <set>

#include "checkpoint/expert_names.h"
#include "core/error.h"

namespace ferrule {
namespace {

using Replacement = ReplacedWeights::Replacement;

const StoredTensor* find_in(const std::map<std::string, const StoredTensor*>& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : found->second;
}

Replacement replacement_of_table(const SavedWeights& saved, const char* name, bool tied) {
  if (const StoredTensor* trained = find_in(saved.trained, name)) return {trained, true};
  // Tied tables are one tensor, under whichever of its names it was saved.
  const StoredTensor* frozen = find_in(saved.frozen, tied ? Model::kEmbeddingName : name);
  if (frozen == nullptr && tied) frozen = find_in(saved.frozen, Model::kHeadName);
  return {frozen};
}

// A table that was resized need not be saved, if all its new rows are token rows.
bool has_rows_for_new_tokens(const AdapterConfig& config, std::string_view table, const Model& base,
                             int64_t vocab_size) {
  const bool has_own = table == Model::kHeadName && !(base.head_is_tied() && config.ties_token_rows());
  const auto is_new = [&](int32_t token) { return token >= base.vocab_size(); };
  return std::ranges::count_if(has_own ? config.head_tokens : config.embedding_tokens, is_new) ==
         vocab_size - base.vocab_size();
}

// Whether modules_to_save names the tensor's module, or one that holds it.
bool is_to_save(std::string name, const AdapterConfig& config) {
  for (size_t dot = name.rfind('.'); dot != std::string::npos; dot = name.rfind('.')) {
    name.resize(dot);
    if (std::ranges::any_of(config.modules_to_save, [&](const std::string& ending) { return is_target(name, ending); }))
      return true;
  }
  return false;
}

}  // namespace

ReplacedWeights::ReplacedWeights(const StoredAdapter& adapter, const Model& base)
    : vocab_size(adapter.vocabulary().size_on(base.vocab_size())) {
  const SavedWeights& saved = adapter.saved();
  const std::string origin = "the adapter in " + adapter.folder().string();
  const Replacement embedding = replacement_of_table(saved, Model::kEmbeddingName, base.head_is_tied());
  const bool head_follows = base.head_is_tied() && adapter.config().ties_tables && embedding.trained;
  const Replacement head =
      head_follows ? embedding : replacement_of_table(saved, Model::kHeadName, base.head_is_tied());
  tied = base.head_is_tied() && head == embedding;
  for (const auto& [name, table] : {std::pair(Model::kEmbeddingName, embedding), std::pair(Model::kHeadName, head)}) {
    if (table.tensor != nullptr) {
      by_name[name] = table;
    } else if (!has_rows_for_new_tokens(adapter.config(), name, base, vocab_size)) {
      throw InputError(
          "{} has a vocabulary of {} tokens and the model one of {}, but it lacks the resized {}; save it again with "
          "save_embedding_layers=True",
          origin, vocab_size, base.vocab_size(), name);
    }
  }

  std::set<std::string> placed = {Model::kEmbeddingName, Model::kHeadName};
  for (const Parameter& parameter : base.parameters()) {
    if (parameter.role == Parameter::Role::Constant || !parameter.expert_layout.empty()) continue;
    for (const Parameter::Slice& slice : parameter.slices) {
      const std::string& name = slice.transformers_name();
      if (const StoredTensor* trained = find_in(saved.trained, name)) {
        if (placed.insert(name).second) by_name[slice.name] = {trained, true};
      } else if (is_to_save(name, adapter.config())) {
        throw InputError("{} lacks the tensor {}, though modules_to_save names it; the adapter is incomplete", origin,
                         name);
      }
    }
  }
  for (const auto& [name, tensor] : saved.trained) {
    if (placed.contains(name)) continue;
    throw InputError(
        "{} has the tensor {}, which this model lacks or cannot replace; it is for another model, or must be merged "
        "with PEFT",
        origin, tensor->name);
  }
}

const Replacement* ReplacedWeights::find(const std::string& name) const {
  const auto found = by_name.find(name);
  return found == by_name.end() ? nullptr : &found->second;
}

}  // namespace ferrule
