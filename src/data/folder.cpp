#include "data/folder.h"

#include <algorithm>
#include <set>

#include "data/columns.h"
#include "data/formats.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;

bool holds_result(const fs::path& folder) {
  const auto has = [&](const char* name) { return fs::exists(folder / name); };
  return std::ranges::any_of(std::array{"adapter_config.json", "stage.json", "tokenizer.json", "shards_manifest.json",
                                        "model.safetensors", "model.safetensors.index.json"},
                             has) ||
         (has("metrics.jsonl") && (has(".lock") || has("checkpoints") || has("report.html")));
}

// For a run that was written among the data. Its checkpoints and shards are results of their own.
bool is_part_of_result(const fs::path& name) {
  static const std::set<std::string> names = {"metrics.jsonl",
                                              "stage.json",
                                              "report.html",
                                              "README.md",
                                              "config.json",
                                              "tokenizer.json",
                                              "vocab.json",
                                              "merges.txt",
                                              "added_tokens.json",
                                              "special_tokens_map.json",
                                              "chat_template.json",
                                              "chat_template.jinja",
                                              "additional_chat_templates"};
  const std::string text = name.string();
  return names.contains(text) || text.ends_with("_config.json") || text.find(".safetensors") != std::string::npos;
}

}  // namespace

Listing list_folder(const fs::path& folder, std::span<const fs::path> outputs) {
  const auto is_output = [&](const fs::path& path) {
    std::error_code absent;
    return std::ranges::any_of(outputs, [&](const fs::path& output) { return fs::equivalent(path, output, absent); });
  };
  const bool holds_run = is_output(folder) || holds_result(folder);
  std::vector<fs::path> files;
  Listing listing;
  for (fs::recursive_directory_iterator entry(folder), end; entry != end; ++entry) {
    const fs::path name = entry->path().lexically_relative(folder);
    if (is_bookkeeping(name)) {
      entry.disable_recursion_pending();
    } else if (is_output(*entry) || (holds_run && is_part_of_result(name)) ||
               (entry->is_directory() && holds_result(*entry))) {
      entry.disable_recursion_pending();
      listing.results.push_back(name.string());
    } else if (entry->is_regular_file()) {
      files.push_back(name);
    }
  }
  std::ranges::sort(files);
  std::ranges::sort(listing.results);
  listing.names = {files.begin(), files.end()};
  return listing;
}

bool is_bookkeeping(const fs::path& name) {
  static const std::set<std::string> states = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json",
                                               "state.json"};
  const auto is_hidden = [](const fs::path& part) {
    return part.string().starts_with('.') || part.string().starts_with("~$") || part == "__MACOSX";
  };
  const std::string file = name.filename().string();
  return std::ranges::any_of(name, is_hidden) || states.contains(file) ||
         (file.starts_with("cache-") && file.ends_with(".arrow"));
}

bool may_hold_records(const fs::path& name, bool as_documents) {
  static const std::set<std::string> notes = {"config.json", "license.txt", "readme.txt", "requirements.txt"};
  if (format_of(name) == Format::Unknown) return false;
  const fs::path file = folded(without_compression(name).filename().string());
  return as_documents || (file.extension() != ".md" && !notes.contains(file.string()));
}

}  // namespace ferrule::data
