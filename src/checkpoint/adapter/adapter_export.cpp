#include "checkpoint/adapter/adapter_export.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <vector>

#include "checkpoint/adapter/expert_adapter.h"
#include "checkpoint/expert_names.h"
#include "checkpoint/safetensors_plan.h"
#include "checkpoint/value_checks.h"
#include "core/error.h"
#include "core/json.h"
#include "core/log.h"

namespace ferrule {
namespace {

using Module = StoredAdapter::Module;

constexpr int64_t kPieceValues = int64_t{1} << 18;

// mlx-lm has one rank and one scale for all modules. Zeros fill up a lower rank, and B takes any other scale.
struct MlxShape {
  int64_t rank = 0;
  double scale = 0;
};

MlxShape common_shape(const StoredAdapter& adapter) {
  MlxShape shape;
  for (const Module& module : adapter.modules()) {
    shape.rank = std::max(shape.rank, module.rank);
    if (std::abs(module.scale) > std::abs(shape.scale)) shape.scale = module.scale;
  }
  return shape;
}

Json mlx_config(const StoredAdapter& adapter, const AdapterConfig& config, MlxShape shape, const StoredNames& names) {
  // Full names pick exactly these modules, whichever layers they are in.
  Json keys = Json::array();
  for (const Module& module : adapter.modules()) keys.push_back(names.stored(module.name));
  const Json lora = {{"rank", shape.rank}, {"scale", shape.scale}, {"dropout", config.dropout}, {"keys", keys}};
  return {{"fine_tune_type", "lora"}, {"model", config.base_model}, {"num_layers", -1}, {"lora_parameters", lora}};
}

// Turns [rows, cols] into [cols, rows], within a matrix of zeros of the given shape.
std::vector<float> transposed(const std::vector<float>& values, int64_t cols, const std::vector<int64_t>& shape,
                              double factor) {
  std::vector<float> result(static_cast<size_t>(shape[0] * shape[1]));
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    result[i % cols * shape[1] + i / cols] = static_cast<float>(values[i] * factor);
  }
  return result;
}

InterleavedB layout_of_b(const Module& module) {
  return {module.parts, std::max<int64_t>(module.experts, 1), module.outputs, module.rank, module.interleaved};
}

std::vector<float> interleaved(const std::vector<float>& b, const Module& module) {
  std::vector<float> result(b.size());
  layout_of_b(module).produce(
      [&](int64_t first, int64_t count, float* target) { std::copy_n(&b[first], count, target); }, 0, std::ssize(b),
      result.data());
  return result;
}

void refuse_for_mlx(const Module& module) {
  if (module.experts == 0 && !is_router(module.name) && !is_latent_expansion(module.name)) return;
  throw InputError(
      "the adapter changes {}, and --format mlx-adapter cannot hold routers, routed experts or kv_b_proj; fuse it into "
      "its model with --format mlx instead",
      module.name);
}

}  // namespace

uint64_t export_adapter(const StoredAdapter& adapter, AdapterFormat format, std::optional<DType> dtype,
                        const std::string& base_model, const OutputTarget& target, std::vector<PlannedFile> companions,
                        const StoredNames& names) {
  const bool for_mlx = format == AdapterFormat::Mlx;
  if (for_mlx && adapter.changes_base()) {
    throw InputError(
        "the adapter changes the embedding, the head or whole weights, which --format mlx-adapter cannot hold; fuse it "
        "into its model with --format mlx instead");
  }
  if (adapter.vision_tensors() > 0)
    notice("The adapter's {} tensors for the vision tower are left out", adapter.vision_tensors());
  const DType type = dtype.value_or(DType::F32);
  const MlxShape common = common_shape(adapter);
  std::vector<TensorToWrite> tensors;
  for (const Module& module : adapter.modules()) {
    if (for_mlx) {
      refuse_for_mlx(module);
      tensors.push_back({names.stored(module.name) + ".lora_a", type, {module.inputs, common.rank}});
      tensors.push_back({names.stored(module.name) + ".lora_b", type, {common.rank, module.outputs}});
    } else {
      const std::string prefix = std::string(kPeftPrefix) + names.stored(peft_wrapper(adapter, module));
      const bool embeds = module.name == kEmbeddingModule;
      tensors.push_back(
          {prefix + (embeds ? ".lora_embedding_A" : ".lora_A.weight"), type, {module.a_rows(), module.inputs}});
      tensors.push_back(
          {prefix + (embeds ? ".lora_embedding_B" : ".lora_B.weight"), type, layout_of_b(module).stored_shape()});
    }
  }
  for (const StoredTensor* saved : adapter.saved().tensors)
    tensors.push_back({stored_for_peft(names, saved->name), type, saved->shape});
  AdapterConfig config = adapter.config();
  if (!base_model.empty()) config.base_model = base_model;
  if (!config.target_parameters.empty() && config.dropout > 0) {
    notice("PEFT has no dropout with routers or experts, so the adapter's {} becomes 0", config.dropout);
    config.dropout = 0;
  }
  std::vector<PlannedFile> files = std::move(companions);
  const TensorPlaces places =
      plan_safetensors(for_mlx ? kMlxAdapterFile : kPeftAdapterFile, tensors, for_mlx ? "mlx" : "pt", files,
                       adapter.record() ? adapter.record()->as_metadata() : AdapterRecord::Metadata());
  files.push_back({kAdapterConfigFile});

  StagedOutput output(target, files);
  const std::filesystem::path config_file = output.staged_path(files.size() - 1);
  if (for_mlx) {
    write_json_file(config_file, mlx_config(adapter, config, common, names));
  } else {
    config.write(config_file, names);
  }
  const auto write = [&](const TensorToWrite& tensor, const std::vector<float>& values, int64_t first = 0) {
    if (type == DType::F16) require_float16_range(values, tensor.name);
    std::vector<std::byte> bytes(values.size() * size_of(type));
    convert_floats(values.data(), DType::F32, bytes.data(), type, values.size());
    const auto [file, offset] = places.at(tensor.name);
    output.write_at({file, offset + first * size_of(type)}, bytes);
  };
  const TensorToWrite* pair = tensors.data();
  for (const Module& module : adapter.modules()) {
    std::vector<float> a(static_cast<size_t>(module.a_rows() * module.inputs));
    std::vector<float> b(static_cast<size_t>(module.b_rows() * module.rank));
    adapter.read_a(module, a.data());
    adapter.read_b(module, b.data());
    if (for_mlx) {
      a = transposed(a, module.inputs, pair[0].shape, 1);
      b = transposed(b, module.rank, pair[1].shape, common.scale == 0 ? 1 : module.scale / common.scale);
    }
    write(pair[0], a);
    write(pair[1], module.experts > 0 ? interleaved(b, module) : b);
    pair += 2;
  }
  for (const StoredTensor* saved : adapter.saved().tensors) {
    for (int64_t first = 0; first < saved->count(); first += kPieceValues) {
      std::vector<float> values(static_cast<size_t>(std::min(kPieceValues, saved->count() - first)));
      saved->read(first, std::ssize(values), values.data(), DType::F32);
      write({stored_for_peft(names, saved->name)}, values, first);
    }
  }
  uint64_t bytes = std::filesystem::file_size(config_file);
  for (const PlannedFile& file : files) bytes += file.size;
  output.commit();
  return bytes;
}

}  // namespace ferrule
