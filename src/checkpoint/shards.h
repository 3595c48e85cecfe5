#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"

// A checkpoint whose files are spread over machines.
namespace ferrule {

// The files that the folder's model is made of, whether or not it has them.
std::set<std::string> weight_files(const std::filesystem::path& folder);

// Those of them that it has. Of each, the header is read, and 2 MiB from all over it.
std::vector<Shard> list_shards(const std::filesystem::path& folder, const std::set<std::string>& names);

}  // namespace ferrule
