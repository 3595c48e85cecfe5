#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace ferrule::workers {

// Where a server's models come from.
struct CatalogOptions {
  std::string model;  // as it was typed, or empty
  std::filesystem::path model_folder;
  std::vector<std::filesystem::path> model_dirs;
  bool hub_cache = false;
  std::vector<std::pair<std::string, std::filesystem::path>> adapters;  // names and folders
  std::string default_adapter;  // a lone --lora without a name, which answers requests that name no model
  std::filesystem::path settings_file;
  std::filesystem::path copies_folder;  // for PrivateCopies
  int64_t max_context = 0;
};

}  // namespace ferrule::workers
