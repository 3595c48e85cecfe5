#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/adapter/stored_adapter.h"

// Finding models and adapters on disk.
namespace ferrule::workers {

struct Found {
  std::string id;
  std::vector<std::string> other_names;
  std::filesystem::path folder;
  bool is_adapter = false;
  std::string base;  // of an adapter: its model's id, or until that is known what its config says
  int64_t rank = 0;  // of an adapter: the highest among its modules
  int64_t context = 0;
  int64_t vocab_size = 0;
  size_t disk_bytes = 0;
  int64_t created = 0;               // in seconds since 1970
  std::optional<std::string> fault;  // why it cannot be served
  bool quantized = false;            // of a model: its checkpoint is
  bool only_in_memory = false;       // it is listed as it was loaded, since its folder has no usable version
  // The rest is of an adapter.
  StoredAdapter::Vocabulary vocabulary;
  bool changes_base = false;
  std::optional<AdapterRecord> record;  // without its samples
  std::string identity;                 // differs whenever its weights may
};

// Reads only the config of a model, and the headers of an adapter. A folder that holds both is a model, unless
// `as_adapter` is set.
Found examine(std::string id, const std::filesystem::path& folder, bool as_adapter = false);
// The folder itself, or else what is in it and in its sub-folders. Each is named as its own folder is, and also by its
// path from the root.
std::vector<Found> scan_folder(const std::filesystem::path& root);
// Those that can be served.
std::vector<Found> scan_hub_cache();
// The one that an adapter's config means: by its folder, by a name, or else the only one with that last word.
const Found* find_base(const std::vector<Found>& models, const std::string& named);

std::string folder_name(const std::filesystem::path& folder);

}  // namespace ferrule::workers
