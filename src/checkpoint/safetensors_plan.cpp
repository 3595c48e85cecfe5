#include "checkpoint/safetensors_plan.h"

#include <nlohmann/json.hpp>

#include "checkpoint/model_files.h"
#include "checkpoint/safetensors_header.h"
#include "core/error.h"
#include "core/json.h"

namespace ferrule {
namespace {

uint64_t bytes_of(const TensorToWrite& tensor) {
  uint64_t bytes = size_of(tensor.dtype);
  for (const int64_t size : tensor.shape) bytes *= static_cast<uint64_t>(size);
  return bytes;
}

}  // namespace

TensorPlaces plan_safetensors(const std::string& name, std::span<const TensorToWrite> tensors,
                              const std::string& framework, std::vector<PlannedFile>& files,
                              std::map<std::string, std::string> metadata) {
  metadata["format"] = framework;
  const std::vector<const TensorToWrite*> order = in_aligned_order(tensors);
  PlannedFile file = PlannedFile::whole(name, safetensors_header_bytes(order, metadata));
  TensorPlaces places;
  for (const TensorToWrite* tensor : order) {
    places[tensor->name] = {files.size(), file.size};
    file.size += bytes_of(*tensor);
  }
  files.push_back(std::move(file));
  return places;
}

TensorPlaces plan_model_shards(std::span<const TensorToWrite> tensors, const std::string& framework,
                               uint64_t shard_bytes, std::vector<PlannedFile>& files) {
  std::vector<size_t> starts = {0};
  uint64_t filled = 0;
  uint64_t total = 0;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const uint64_t bytes = bytes_of(tensors[i]);
    if (filled > 0 && filled + bytes > shard_bytes) {
      starts.push_back(i);
      filled = 0;
    }
    filled += bytes;
    total += bytes;
  }
  const size_t count = starts.size();
  if (count == 1) return plan_safetensors(kWeightsFile, tensors, framework, files);

  starts.push_back(tensors.size());
  TensorPlaces places;
  for (size_t i = 0; i < count; ++i) {
    places.merge(plan_safetensors(format_text("model-{:05}-of-{:05}.safetensors", i + 1, count),
                                  tensors.subspan(starts[i], starts[i + 1] - starts[i]), framework, files));
  }
  Json index = {{"metadata", {{"total_size", total}}}};
  for (const auto& [name, place] : places) index["weight_map"][name] = files[place.file].name;
  files.push_back(PlannedFile::whole(kShardIndexFile, json_text(index, 2) + '\n'));
  return places;
}

}  // namespace ferrule
