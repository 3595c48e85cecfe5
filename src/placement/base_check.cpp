#include "placement/base_check.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "checkpoint/adapter/fused_adapters.h"
#include "core/error.h"

namespace ferrule {
namespace {

using Role = Parameter::Role;

// Adapters hold samples that were taken this way, so changing it needs a new format_version in AdapterRecord.
constexpr size_t kLayers = 4;
constexpr int64_t kRows = 4;
constexpr int64_t kColumns = 32;

std::vector<float> sample(const StoredRows& stored, int64_t rows, int64_t cols) {
  const int64_t count = std::min(rows, kRows);
  std::vector<float> row(static_cast<size_t>(cols));
  std::vector<float> values;
  for (int64_t index = 0; index < count; ++index) {
    stored.read((2 * index + 1) * rows / (2 * count),
                unquantized({reinterpret_cast<std::byte*>(row.data()), DType::F32, 1, cols, cols}));
    values.insert(values.end(), row.begin(), row.begin() + std::min(cols, kRows * kColumns / count));
  }
  std::ranges::replace_if(values, [](float value) { return !std::isfinite(value); }, 0.0F);  // JSON has none
  return values;
}

}  // namespace

WeightSamples sample_base(const ModelSource& source) {
  const Model& model = source.model();
  std::set<size_t> layers;
  for (size_t index = 0; index < kLayers; ++index) layers.insert(index * (model.layer_count() - 1) / (kLayers - 1));

  WeightSamples samples{.quantized = is_quantized_checkpoint(source.config().json())};
  for (const Parameter& parameter : model.parameters()) {
    // A zero-centred norm is rounded otherwise in MLX's files, which add its offset first.
    const bool is_norm = parameter.role == Role::Norm && parameter.offset == 0;
    if ((!is_norm && parameter.role != Role::Matrix) || !parameter.stack.empty() || !model.keeps(parameter)) continue;
    for (const Parameter::Slice& slice : parameter.slices) {
      const StoredRows* stored = source.base_rows(slice.name);
      // The embedding and head are left out, since a base stays itself when they are resized.
      const auto layer = parameter.owner.layer_index();
      if (stored == nullptr || (layer ? !layers.contains(*layer) : !is_norm)) continue;
      (is_norm ? samples.norms : samples.matrices)[slice.transformers_name()] =
          is_norm ? sample(*stored, 1, slice.size) : sample(*stored, slice.size, parameter.width);
    }
  }
  return samples;
}

void check_base(const ModelSource& source, const StoredAdapter& adapter) {
  const std::string model = std::filesystem::path(source.config().origin()).parent_path().string();
  if (is_fused_into(adapter, source.config().json())) {
    throw InputError(
        "the adapter in {} is already fused into the model in {}, and would apply twice; use the model alone, or the "
        "adapter on its base, or add --allow-other-base",
        adapter.folder().string(), model);
  }
  if (!adapter.record()) return;
  if (const auto difference = find_difference(adapter.record()->base, sample_base(source))) {
    throw InputError(
        "the adapter in {} was trained on another base, '{}': in the model in {}, {} differs from it by {:.3g}%, which "
        "no other type or quantization explains. Use that base, or add --allow-other-base",
        adapter.folder().string(), adapter.config().base_model, model, difference->tensor, 100 * difference->share);
  }
}

}  // namespace ferrule
