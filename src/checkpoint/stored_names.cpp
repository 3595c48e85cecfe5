#include "checkpoint/stored_names.h"

#include <algorithm>
#include <array>

#include "checkpoint/safetensors.h"

namespace ferrule {
namespace {

std::optional<std::string> with_prefix_replaced(std::string_view name, std::string_view from, std::string_view to) {
  if (!name.starts_with(from)) return std::nullopt;
  return std::string(to).append(name.substr(from.size()));
}

// Where `part` stands in `name` as whole components.
size_t find_components(std::string_view name, std::string_view part) {
  for (size_t first = name.find(part); first != std::string_view::npos; first = name.find(part, first + 1)) {
    const size_t end = first + part.size();
    if ((first == 0 || name[first - 1] == '.') && (end == name.size() || name[end] == '.')) return first;
  }
  return std::string_view::npos;
}

void replace_components(std::string& name, std::string_view from, std::string_view to) {
  if (const size_t first = find_components(name, from); first != std::string_view::npos)
    name.replace(first, from.size(), to);
}

bool has_any(const TensorFiles& files, std::span<const StoredNames::Renamed> modules) {
  return std::ranges::any_of(modules, [&](const StoredNames::Renamed& module) {
    return std::ranges::any_of(files.tensors(), [&](const StoredTensor& tensor) {
      return find_components(tensor.name, module.stored) != std::string_view::npos;
    });
  });
}

// An adapter is read without its model, so it is told by these names, which mlx-lm gives and no family declares.
constexpr StoredNames::Renamed kMlxFeedForward[] = {{"feed_forward.w1", "feed_forward.gate_proj"},
                                                    {"feed_forward.w3", "feed_forward.up_proj"},
                                                    {"feed_forward.w2", "feed_forward.down_proj"}};

}  // namespace

StoredNames StoredNames::of_checkpoint(const TensorFiles& files, const StoredNames& own) {
  const bool is_renamed = has_any(files, own.modules_);
  for (StoredNames names : {StoredNames(), nested_for_transformers(), nested_for_mlx(), StoredNames("", kHead)}) {
    if (is_renamed) names.modules_ = own.modules_;
    if (files.find(names.stored("model.embed_tokens.weight")) != nullptr) return names;
  }
  return files.find(backbone().stored("model.embed_tokens.weight")) != nullptr ? backbone() : StoredNames();
}

StoredNames StoredNames::of_adapter(const TensorFiles& files, std::string_view prefix) {
  const auto has = [&](std::string_view start) {
    const std::string whole = std::string(prefix).append(start);
    return std::ranges::any_of(files.tensors(),
                               [&](const StoredTensor& tensor) { return tensor.name.starts_with(whole); });
  };
  for (const StoredNames& names : {nested_for_transformers(), nested_for_mlx(), backbone()}) {
    if (has(names.body_)) return names;
  }
  if (has_any(files, kMlxFeedForward)) return StoredNames(kMlxFeedForward);
  return has("model.embeddings.") ? StoredNames(kEmbeddings) : StoredNames();
}

std::string StoredNames::stored(std::string_view declared) const {
  auto name = with_prefix_replaced(declared, kBody, body_);
  if (!name) return with_prefix_replaced(declared, kHead, head_).value_or(std::string(declared));
  for (const Renamed& module : modules_) replace_components(*name, module.declared, module.stored);
  return *std::move(name);
}

std::optional<std::string> StoredNames::declared(std::string_view stored) const {
  if (auto name = with_prefix_replaced(stored, head_, kHead)) return name;
  auto name = with_prefix_replaced(stored, body_, kBody);
  if (!name) return name;
  for (const Renamed& module : modules_) replace_components(*name, module.stored, module.declared);
  return name;
}

bool is_in_vision_tower(std::string_view stored) {
  constexpr std::array<std::string_view, 7> kParts = {
      "visual.",      "vision_tower.", "vision_embedder.",      "embed_vision.",
      "audio_tower.", "embed_audio.",  "multi_modal_projector."};
  if (stored.starts_with("model.")) stored.remove_prefix(stored.find('.') + 1);
  return std::ranges::any_of(kParts, [&](std::string_view part) { return stored.starts_with(part); });
}

}  // namespace ferrule
