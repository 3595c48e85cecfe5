#include "engine/data_location.h"

#include "core/error.h"
#include "data/record_file.h"
#include "data/shards.h"
#include "data/splits.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Use = DataLocation::Use;

bool is_folder(const fs::path& path) {
  std::error_code unreadable;
  return fs::is_directory(path, unreadable);
}

// The one file or folder of token shards that it stands for, unless it has splits.
std::optional<fs::path> without_splits(const DataLocation& location, Use use) {
  const fs::path path = location.paths.front();
  if (!is_folder(path)) return is_hub_dataset(".", location.paths.front()) ? std::nullopt : std::optional(path);
  // As Chronos keeps them.
  fs::path inside = path / (location.is_corpus ? "pretrain" : "sft") / (use == Use::Training ? "train" : "valid");
  if (data::holds_shards(inside)) return inside;
  return data::holds_shards(path) ? std::optional(path) : std::nullopt;
}

bool is_read_whole(const DataLocation& location, const Names& names) {
  return location.is_corpus && location.subset.empty() && location.split.empty() && is_folder(location.paths.front()) &&
         !names.empty() && !data::are_plain_splits(names);
}

DataSource chosen_files(const DataLocation& location, const ChooseFiles& choose) {
  if (!is_folder(location.paths.front()))
    return {location.paths.front(), download_dataset(location.paths.front(), choose, location.on_download)};
  DataSource source{location.paths.front()};
  for (const std::string& name : choose(data::data_files_in(location.paths.front())))
    source.files.push_back(fs::path(location.paths.front()) / name);
  if (source.files.size() == 1) source.name = source.files.front().string();
  return source;
}

}  // namespace

bool is_hub_dataset(const fs::path& folder, const std::string& typed) {
  const fs::path path = typed.substr(0, typed.find('@'));
  return is_hub_id(typed) && path.has_parent_path() && !is_folder(folder / path.parent_path()) &&
         data::format_of(path) == data::Format::Unknown;
}

DataSource DataLocation::find(Use use) const {
  const std::string& path = paths.front();
  if (const auto only = without_splits(*this, use)) {
    if (!split.empty()) throw InputError("{} has no splits to choose from; those are for a folder or a hub id", path);
    if (!subset.empty()) throw InputError("{} has no subsets; leave out --subset", path);
    return DataSource::of_file(*only);
  }
  return chosen_files(*this, [&](const Names& names) {
    if (is_read_whole(*this, names)) return names;
    const data::Splits splits(names, subset, path);
    if (!split.empty()) return splits.files_of(Names{split});
    // A folder that is given for evaluation and has no splits is meant whole.
    if (use == Use::Training || !splits.are_named()) return splits.files_of(Names{"train"});
    return splits.files_of(use == Use::Test ? Names{"test", "valid"} : Names{"valid"});
  });
}

std::optional<DataSource> DataLocation::own_validation() const {
  const std::string& path = paths.front();
  if (without_splits(*this, Use::Training)) return std::nullopt;
  const DataSource found = chosen_files(*this, [&](const Names& names) {
    if (is_read_whole(*this, names)) return Names();
    const data::Splits splits(names, subset, path);
    return splits.has("valid") ? splits.files_of(Names{"valid"}) : Names();
  });
  return found.files.empty() ? std::nullopt : std::optional(found);
}

}  // namespace ferrule
