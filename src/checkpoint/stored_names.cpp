#include "checkpoint/stored_names.h"

#include <algorithm>

#include "checkpoint/safetensors.h"

namespace ferrule {
namespace {

std::optional<std::string> with_prefix_replaced(std::string_view name, std::string_view from, std::string_view to) {
  if (!name.starts_with(from)) return std::nullopt;
  return std::string(to).append(name.substr(from.size()));
}

}  // namespace

StoredNames StoredNames::nested_for_transformers() { return {"model.language_model.", kHead}; }
StoredNames StoredNames::nested_for_mlx() { return {"language_model.model.", "language_model.lm_head"}; }

StoredNames StoredNames::of_checkpoint(const TensorFiles& files) {
  for (const StoredNames& names :
       {StoredNames(), nested_for_transformers(), nested_for_mlx(), StoredNames("", kHead)}) {
    if (files.find(names.stored("model.embed_tokens.weight")) != nullptr) return names;
  }
  return {};
}

StoredNames StoredNames::of_adapter(const TensorFiles& files, std::string_view prefix) {
  for (const StoredNames& names : {nested_for_transformers(), nested_for_mlx()}) {
    const std::string body = std::string(prefix).append(names.body_);
    if (std::ranges::any_of(files.tensors(), [&](const StoredTensor& tensor) { return tensor.name.starts_with(body); }))
      return names;
  }
  return {};
}

std::string StoredNames::stored(std::string_view declared) const {
  if (auto name = with_prefix_replaced(declared, kBody, body_)) return *std::move(name);
  return with_prefix_replaced(declared, kHead, head_).value_or(std::string(declared));
}

std::optional<std::string> StoredNames::declared(std::string_view stored) const {
  if (auto name = with_prefix_replaced(stored, head_, kHead)) return name;
  return with_prefix_replaced(stored, body_, kBody);
}

bool is_in_vision_tower(std::string_view stored) {
  if (stored.starts_with("model.")) stored.remove_prefix(stored.find('.') + 1);
  return stored.starts_with("visual.") || stored.starts_with("vision_tower.");
}

}  // namespace ferrule
