#include "placement/stored_model.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

// The same bytes in the same type.
bool same_tensor(const StoredTensor* a, const StoredTensor* b) {
  if (a == nullptr || b == nullptr) return a == b;
  if (a->shape != b->shape || a->dtype != b->dtype) return false;
  const uint64_t bytes = a->count() * (a->dtype.ends_with("32") ? 4 : a->dtype.ends_with("16") ? 2 : 1);
  std::vector<std::byte> left;
  std::vector<std::byte> right;
  for (uint64_t first = 0; first < bytes && left == right; first += left.size()) {
    left.resize(std::min<uint64_t>(1 << 20, bytes - first));
    right.resize(left.size());
    a->file->read_at(a->offset + first, left);
    b->file->read_at(b->offset + first, right);
  }
  return left == right;
}

class Finder {
 public:
  Finder(const Config& config, const TensorFiles& files, const StoredNames& names)
      : config_(config),
        files_(files),
        names_(names),
        origin_("the checkpoint in " + std::filesystem::path(config.origin()).parent_path().string()) {}

  const StoredTensor* find(const std::string& declared) const { return files_.find(names_.stored(declared)); }

  bool is_in_mlx_order(const Parameter& parameter) const {
    const Parameter::Slice& slice = parameter.slices.front();
    const StoredTensor* stored = parameter.role == Role::Convolution ? find(slice.name) : nullptr;
    return stored != nullptr && stored->shape == parameter.mlx_shape_of(slice);
  }

  // MLX's files are told by their convolutions, as mlx-lm does. Their metadata is lost when a tool writes them again.
  bool was_converted_by_mlx(const Model& model) const {
    const auto convolution = std::ranges::find(model.parameters(), Role::Convolution, &Parameter::role);
    if (convolution != model.parameters().end()) return is_in_mlx_order(*convolution);
    const auto format = files_.metadata().find("format");
    return format != files_.metadata().end() && format->second == "mlx";
  }

  StoredRows open(const Parameter& parameter, const Parameter::Slice& slice) const {
    const std::vector<int64_t> shape =
        is_in_mlx_order(parameter) ? parameter.mlx_shape_of(slice) : parameter.shape_of(slice);
    if (!parameter.expert_layout.empty() && find(slice.name) == nullptr)
      return StoredRows::open_experts(files_, config_.json(), names_, parameter.expert_layout, origin_);
    const bool is_renamed = find(slice.name) == nullptr && find(slice.transformers_name()) != nullptr;
    return StoredRows::open(files_, config_.json(), names_.stored(is_renamed ? slice.alias : slice.name), shape,
                            origin_);
  }

 private:
  const Config& config_;
  const TensorFiles& files_;
  StoredNames names_;
  std::string origin_;
};

bool is_set_aside(const Model& model, const StoredNames& names, const std::string& stored) {
  const std::string name = names.declared(stored).value_or(stored);
  // A tied head may be stored all the same, and old checkpoints hold RoPE's frequencies.
  if (name.starts_with("lm_head.") || name.ends_with(".inv_freq") || is_in_vision_tower(stored)) return true;
  return std::ranges::any_of(model.set_aside(), [&](const std::string& prefix) {
    return name.starts_with(prefix) || stored.starts_with(prefix);
  });
}

void report_unused(const StoredModel& found, const Model& model, const TensorFiles& files, const StoredNames& names) {
  const std::vector<StoredTensor>& tensors = files.tensors();
  std::vector<bool> used(tensors.size());
  for (const auto& [name, rows] : found.rows) {
    for (const StoredMatrix& matrix : rows.matrices()) {
      for (const StoredTensor* plane : {matrix.codes, matrix.scales, matrix.biases}) {
        if (plane != nullptr) used[plane - tensors.data()] = true;
      }
    }
  }
  std::vector<std::string_view> unused;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!used[i] && !is_set_aside(model, names, tensors[i].name)) unused.push_back(tensors[i].name);
  }
  if (!unused.empty())
    notice("The checkpoint has {} tensors that its config does not use, such as {}", unused.size(), unused.front());
}

}  // namespace

StoredModel StoredModel::open(const Model& model, const Config& config, const TensorFiles& files,
                              const StoredNames& names) {
  const Finder finder(config, files, names);
  const bool offsets_folded = family_of(config).mlx_folds_norm_offsets && finder.was_converted_by_mlx(model);
  StoredModel found{.has_vision_tower = std::ranges::any_of(files.tensors(), is_in_vision_tower, &StoredTensor::name)};
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.role == Role::Constant) continue;
    for (const Parameter::Slice& slice : parameter.slices) {
      if (parameter.optional && finder.find(slice.name) == nullptr) {
        found.lacks_optional_parts = true;
        continue;
      }
      StoredRows& rows = found.rows[slice.name] = finder.open(parameter, slice);
      if (offsets_folded) rows.shift_by(-parameter.offset);
    }
  }
  report_unused(found, model, files, names);
  if (model.head_is_tied()) found.rows[Model::kHeadName] = found.rows.at(Model::kEmbeddingName);
  return found;
}

Config untie_if_needed(Config config, const TensorFiles& files, const StoredNames& names) {
  const Finder finder(config, files, names);
  if (!with_family_defaults(config).flag("tie_word_embeddings", false) || finder.find(Model::kHeadName) == nullptr)
    return config;
  const auto same = [&](const std::string& plane) {
    return same_tensor(finder.find("model.embed_tokens." + plane), finder.find("lm_head." + plane));
  };
  // Ranks that cannot compare the two would each hold a copy anyway.
  if (!files.is_listed()) {
    if (same("weight") && same("scales")) return config;
    notice("{} ties {} to the embedding, but the stored tensors differ; both are kept", config.origin(),
           Model::kHeadName);
  }
  Json untied = config.json();
  untied["tie_word_embeddings"] = false;
  return {untied, config.origin()};
}

}  // namespace ferrule
