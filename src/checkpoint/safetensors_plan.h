#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/staged_output.h"

// Lays safetensors files out ahead, so that their tensors can be made in any order. `produce` is not used.
namespace ferrule {

using TensorPlaces = std::map<std::string, FilePlace>;

// Adds one file to `files`. `framework` is "pt" or "mlx".
TensorPlaces plan_safetensors(const std::string& name, std::span<const TensorToWrite> tensors,
                              const std::string& framework, std::vector<PlannedFile>& files,
                              std::map<std::string, std::string> metadata = {});

// Adds model.safetensors, or shards and their index. Only a shard of one tensor is larger than `shard_bytes`.
TensorPlaces plan_model_shards(std::span<const TensorToWrite> tensors, const std::string& framework,
                               uint64_t shard_bytes, std::vector<PlannedFile>& files);

}  // namespace ferrule
