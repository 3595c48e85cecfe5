#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace ferrule {

// Where a data set's records are: in files, in one folder of token shards, or in memory.
struct DataSource {
  std::string name;  // as the user gave it
  std::vector<std::filesystem::path> files;
  std::span<const std::string> held;  // JSON objects, which must outlive it

  static DataSource of_file(const std::filesystem::path& path) { return {path.string(), {path}}; }
};

}  // namespace ferrule
