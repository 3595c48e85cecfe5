#include "workers/discovery.h"

#include <algorithm>
#include <cctype>
#include <chrono>
#include <utility>

#include "checkpoint/model_files.h"
#include "checkpoint/stored_matrix.h"
#include "core/error.h"
#include "hub/hub.h"
#include "models/registry.h"

namespace ferrule::workers {
namespace {

namespace fs = std::filesystem;

bool has_file(const fs::path& folder, const char* name) {
  std::error_code ignored;
  return fs::is_regular_file(folder / name, ignored);
}

bool holds_weights(const fs::path& folder) {
  return has_file(folder, "config.json") || has_file(folder, kAdapterConfigFile);
}

// Sorted, and without hidden ones, where programs keep what is unfinished.
std::vector<fs::path> sub_folders(const fs::path& folder) {
  std::vector<fs::path> folders;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.is_directory(ignored) && !entry.path().filename().string().starts_with('.')) folders.push_back(entry);
  }
  std::ranges::sort(folders);
  return folders;
}

void measure_files(Found& found) {
  for (const auto& entry : fs::directory_iterator(found.folder)) {
    if (entry.path().extension() != ".safetensors" || !entry.is_regular_file()) continue;
    found.disk_bytes += entry.file_size();
    const auto written = std::chrono::file_clock::to_sys(entry.last_write_time()).time_since_epoch();
    found.created = std::max<int64_t>(found.created, std::chrono::floor<std::chrono::seconds>(written).count());
  }
}

}  // namespace

std::string folder_name(const fs::path& folder) {
  const fs::path plain = fs::absolute(folder).lexically_normal();
  return (plain.has_filename() ? plain : plain.parent_path()).filename().string();
}

Found examine(std::string id, const fs::path& folder, bool as_adapter) {
  Found found{.id = std::move(id), .folder = fs::absolute(folder)};
  // Some tools save the base's config.json beside an adapter, and an earlier run may have left one.
  const bool holds_model = has_file(folder, "config.json") && !first_weights_file(folder).empty();
  found.is_adapter = has_file(folder, kAdapterConfigFile) && (as_adapter || !holds_model);
  try {
    if (found.is_adapter) {
      const StoredAdapter adapter = StoredAdapter::open(folder);
      found.base = adapter.config().base_model;
      found.rank = adapter.highest_rank();
      found.vocabulary = adapter.vocabulary();
      found.changes_base = adapter.changes_base();
      found.identity = adapter.identity();
      if (const auto& record = adapter.record())
        found.record = {{.quantized = record->base.quantized}, record->quantize, record->layers_only};
    } else {
      const Config config = decoder_config(Config::read(folder / "config.json"));
      const std::unique_ptr<Model> model = make_model(config);
      found.quantized = is_quantized_checkpoint(config.json());
      found.context = model->max_context();
      found.vocab_size = model->vocab_size();
    }
    measure_files(found);
  } catch (const std::runtime_error& error) {
    found.fault = error.what();
  }
  return found;
}

std::vector<Found> scan_folder(const fs::path& root) {
  if (holds_weights(root)) return {examine(folder_name(root), root)};
  std::vector<Found> found;
  std::vector<fs::path> groups;
  for (const fs::path& folder : sub_folders(root)) {
    holds_weights(folder) ? found.push_back(examine(folder_name(folder), folder)) : groups.push_back(folder);
  }
  for (const fs::path& group : groups) {
    for (const fs::path& folder : sub_folders(group)) {
      if (!holds_weights(folder)) continue;
      found.push_back(examine(folder_name(folder), folder));
      found.back().other_names = {folder_name(group) + '/' + folder_name(folder)};
    }
  }
  return found;
}

std::vector<Found> scan_hub_cache() {
  std::vector<Found> found;
  for (const auto& [id, folder] : cached_models()) {
    Found model = examine(id, folder);
    if (!model.fault && (model.is_adapter || has_file(folder, "tokenizer.json"))) found.push_back(std::move(model));
  }
  return found;
}

namespace {

// Unsloth trains on its own 4-bit copy of a model, and names that as the base.
std::string plain_name(const std::string& id) {
  std::string name = folder_name(id);
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  for (const std::string_view suffix : {"-bnb-4bit", "-unsloth"}) {
    if (name.ends_with(suffix)) name.resize(name.size() - suffix.size());
  }
  return name;
}

}  // namespace

const Found* find_base(const std::vector<Found>& models, const std::string& named) {
  if (named.empty()) return nullptr;
  std::vector<const Found*> namesakes;
  const Found* by_name = nullptr;
  for (const Found& model : models) {
    if (model.is_adapter) continue;
    if (std::error_code ignored; fs::equivalent(model.folder, named, ignored)) return &model;
    if (model.id == named || std::ranges::count(model.other_names, named) > 0) by_name = &model;
    if (plain_name(model.id) == plain_name(named)) namesakes.push_back(&model);
  }
  const auto is_spelled_otherwise = [&](const Found* model) { return folder_name(model->id) != folder_name(named); };
  if (!std::ranges::all_of(namesakes, is_spelled_otherwise)) std::erase_if(namesakes, is_spelled_otherwise);
  return by_name != nullptr || namesakes.size() != 1 ? by_name : namesakes.front();
}

}  // namespace ferrule::workers
