#include "workers/folder_version.h"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/adapter/stored_adapter.h"
#include "checkpoint/model_files.h"
#include "checkpoint/shards.h"
#include "core/file_changes.h"
#include "hub/hub.h"

namespace ferrule::workers {
namespace {

namespace fs = std::filesystem;

constexpr std::array kTokenizerFiles = {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"};
constexpr std::array kServersFiles = {"chat_template.jinja", "chat_template.json",
                                      "additional_chat_templates/tool_use.jinja", "generation_config.json"};

bool is_servers(const std::string& name) {
  return std::ranges::count(kServersFiles, name) > 0 || fs::path(name).is_absolute();
}

bool is_text(const std::string& name) {
  return is_servers(name) || std::ranges::count(kTokenizerFiles, name) > 0 || name == "config.json";
}

FolderVersion stamped(const fs::path& folder, std::set<std::string> names) {
  names.insert(kTokenizerFiles.begin(), kTokenizerFiles.end());
  names.insert(kServersFiles.begin(), kServersFiles.end());
  FolderVersion version{.folder = folder.string()};
  for (const std::string& name : names) version.stamps[name] = os::stamp_of(folder / name);
  return version;
}

}  // namespace

FolderVersion FolderVersion::of_model(const fs::path& folder, const fs::path& chat_template) {
  std::set<std::string> names = {"config.json", kWeightsFile, kShardIndexFile};
  if (!chat_template.empty()) names.insert(fs::absolute(chat_template).string());
  // The index is stamped before it is read.
  FolderVersion version = stamped(folder, std::move(names));
  for (const std::string& shard : weight_files(folder)) version.stamps.emplace(shard, os::stamp_of(folder / shard));
  // A rank adds the shards that it needs to a snapshot of the hub, whose commit says what they hold.
  if (!hub_id_of(folder).empty())
    std::erase_if(version.stamps, [](const auto& file) { return !is_text(file.first) && file.second.empty(); });
  return version;
}

FolderVersion FolderVersion::of_adapter(const fs::path& folder) {
  return stamped(folder, {kAdapterConfigFile, kPeftAdapterFile, kMlxAdapterFile, kPmetalAdapterFile});
}

FolderVersion FolderVersion::only(Part part) const {
  FolderVersion version = *this;
  std::erase_if(version.stamps, [part](const auto& file) {
    return part == Part::Worker ? is_servers(file.first) : is_text(file.first) != (part == Part::Text);
  });
  return version;
}

bool FolderVersion::has_any_file() const {
  return std::ranges::any_of(stamps, [](const auto& file) { return !file.second.empty(); });
}

std::optional<fs::path> FolderVersion::changed_file() const {
  for (const auto& [name, stamp] : stamps) {
    if (fs::path file = fs::path(folder) / name; os::stamp_of(file) != stamp) return file;
  }
  return std::nullopt;
}

void FolderVersion::require_unchanged() const {
  if (const auto file = changed_file()) throw FilesChanged(*file);
}

void FolderVersion::read(const std::function<void(const fs::path& folder)>& use) const {
  std::optional<fs::path> changed = changed_file();
  if (!changed) {
    try {
      use(folder);
      changed = changed_file();
      if (!changed) return;
    } catch (const std::runtime_error&) {
      changed = changed_file();
      if (!changed) throw;
    }
  }
  if (copy.empty()) throw FilesChanged(*changed);
  use(copy);
}

}  // namespace ferrule::workers
