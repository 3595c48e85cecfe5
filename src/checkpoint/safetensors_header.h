#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

// The JSON parts of the safetensors format, for this layer only.
namespace ferrule {

constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

struct SafetensorsHeader {
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Succeeds only if the tensors tile the rest of the file exactly.
SafetensorsHeader read_safetensors_header(const os::File& file);
// Wider types go first, which aligns every tensor for readers that map the file.
std::vector<const TensorToWrite*> in_aligned_order(std::span<const TensorToWrite> tensors);
// The bytes that precede the data, when the tensors follow in this order.
std::string safetensors_header_bytes(std::span<const TensorToWrite* const> tensors,
                                     const std::map<std::string, std::string>& metadata);

// Each tensor's shard, a path that stays inside the index's folder.
std::map<std::string, std::string> read_shard_index(const std::filesystem::path& path);

std::set<std::string> shards_of(const std::filesystem::path& folder);

}  // namespace ferrule
