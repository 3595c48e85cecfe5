#include "data/data_location.h"

#include <algorithm>
#include <set>

#include "checkpoint/output_files.h"
#include "core/error.h"
#include "core/log.h"
#include "data/columns.h"
#include "data/folder.h"
#include "data/formats.h"
#include "data/shards.h"
#include "data/splits.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;
using Paths = std::vector<fs::path>;
using Use = DataLocation::Use;
using data::Splits;

enum class Holder : uint8_t { Folder, Hub, Archive, Workbook };

// Finds the files of one --dataset after another.
class Finder {
 public:
  // Without a use it finds only validation splits, and says nothing.
  Finder(const DataLocation& location, std::optional<Use> use) : location_(location), use_(use) {}

  DataSource find_all() {
    DataSource source{.is_corpus = location_.is_corpus};
    for (const std::string& path : location_.paths) {
      const Paths files = find(path);
      if (files.empty()) continue;
      source.name +=
          (source.name.empty() ? "" : " + ") + (files.size() == 1 && is_folder(path) ? files.front().string() : path);
      source.files.insert(source.files.end(), files.begin(), files.end());
    }
    const std::string& first = location_.paths.front();
    if (use_ && !location_.split.empty() && !has_splits_)
      throw InputError("{} has no splits to choose from; those are for a folder or a hub id", first);
    if (use_ && !location_.subset.empty() && !has_subset_)
      throw InputError("{} has no subset '{}'; leave out --subset", first, location_.subset);
    return source;
  }

 private:
  Paths find(const std::string& typed) {
    const fs::path path = typed;
    if (is_folder(path)) return find_in_folder(path);
    if (is_hub_dataset(".", typed)) return find_on_hub(typed);
    const Names members = data::members_of(path);
    return members.empty() ? without_splits(path) : find_in_container(path, members, true);
  }

  // It is meant whole, except where the validation split of all the data sets is asked for.
  Paths without_splits(const fs::path& path) const {
    return !use_ || (use_ == Use::Validation && !location_.split.empty()) ? Paths() : Paths{path};
  }

  Paths find_in_folder(const fs::path& folder) {
    // Shards for several stages and splits may share one folder.
    const fs::path inside = folder / (location_.is_corpus ? "pretrain" : "sft") /
                            (use_.value_or(Use::Training) == Use::Training ? "train" : "valid");
    if (data::holds_shards(inside)) return without_splits(inside);
    if (data::holds_shards(folder)) return without_splits(folder);
    Paths outputs = location_.further_outputs;
    outputs.push_back(location_.output);
    const data::Listing listing = data::list_folder(folder, outputs);
    const bool is_saved = fs::exists(folder / "dataset_dict.json");
    const Names chosen = choose(listing.names, folder.string(), Holder::Folder, true, is_saved);
    report(folder.string(), listing.names, chosen, listing.results);
    Paths files;
    for (const std::string& name : chosen) add_file(folder / name, files);
    return files;
  }

  Paths find_on_hub(const std::string& id) {
    Names all;
    Names chosen;
    const auto pick = [&](const Names& names) { return chosen = choose(all = names, id, Holder::Hub, true, true); };
    Paths files;
    for (const fs::path& file : download_dataset(id, pick, location_.on_download)) add_file(file, files);
    report(id, all, chosen);
    return files;
  }

  // A folder's archive or workbook may have splits of its own, unless it is one.
  void add_file(const fs::path& file, Paths& files) {
    const Names members = data::members_of(file);
    if (members.empty()) return files.push_back(file);
    std::ranges::move(find_in_container(file, members, false), std::back_inserter(files));
  }

  Paths find_in_container(const fs::path& file, const Names& members, bool was_given) {
    const Holder holder = data::format_of(file) == data::Format::Archive ? Holder::Archive : Holder::Workbook;
    const bool is_saved =
        std::ranges::any_of(members, [](const fs::path& name) { return name.filename() == "dataset_dict.json"; });
    Names chosen = candidates(members, holder, location_.is_corpus);
    if (was_given && chosen.size() == 1 && location_.subset.empty() && location_.split.empty()) {
      if (!use_) return {};
    } else if (was_given || (use_ && data::split_named_by(file.string()).empty() && !chosen.empty())) {
      chosen = choose(members, file.string(), holder, was_given, is_saved);
    }
    report(file.string(), members, chosen);
    Paths files;
    for (const std::string& name : chosen) files.push_back(file / name);
    return files;
  }

  static Names candidates(Names names, Holder holder, bool as_documents) {
    if (holder == Holder::Workbook) return names;
    std::erase_if(names, [&](const fs::path& name) {
      return data::is_bookkeeping(name) || !data::may_hold_records(name, as_documents);
    });
    return names;
  }

  // --subset and --split are for what was given, and not for what lies in it.
  Names choose(const Names& names, const std::string& place, Holder holder, bool was_given, bool is_exported) {
    const Names records = candidates(names, holder, false);
    const Splits::Origin origin = is_exported ? Splits::Origin::Exported : Splits::Origin::Typed;
    std::string subset = was_given ? location_.subset : "";
    const std::string split = was_given ? location_.split : "";
    // Of several data sets, only some need have it.
    if (location_.paths.size() > 1 &&
        std::ranges::none_of(records, [&](const std::string& name) { return data::lies_in_subset(name, subset); }))
      subset.clear();
    has_subset_ = has_subset_ || !subset.empty();
    has_splits_ = has_splits_ || was_given;

    if (location_.is_corpus && !is_exported && holder != Holder::Workbook && subset.empty() && split.empty()) {
      Names documents = candidates(names, holder, true);
      Names but_readme = documents;
      std::erase_if(but_readme, [](const fs::path& name) { return data::folded(name.stem().string()) == "readme"; });
      if (!documents.empty() && (records.empty() || !Splits(but_readme, "", place).are_plain())) {
        check_no_twins(documents, place);
        return use_ ? documents : Names();
      }
    }
    if (records.empty())
      throw InputError("{} holds no .jsonl, .json, .csv, .tsv, .xlsx, .parquet, .arrow or .txt file", place);
    const Splits splits(records, subset, place, origin);
    if (!use_) return splits.has("valid") ? splits.files_of(Names{"valid"}) : Names();
    if (!split.empty()) return splits.files_of(Names{split});
    // A folder that is given for evaluation and has no splits is meant whole.
    if (use_ == Use::Training || !splits.are_named()) return splits.training_files();
    return splits.files_of(use_ == Use::Test ? Names{"test", "valid"} : Names{"valid"});
  }

  static void check_no_twins(const Names& names, const std::string& place) {
    std::set<fs::path> seen;
    for (const std::string& name : names) {
      if (seen.insert(data::without_compression(name)).second) continue;
      throw InputError("{} holds {} both compressed and not; move one away", place,
                       data::without_compression(name).string());
    }
  }

  void report(const std::string& place, const Names& names, const Names& chosen, const Names& results = {}) const {
    if (!use_) return;
    const std::set<std::string> read(chosen.begin(), chosen.end());
    Names left_out;
    for (const std::string& name : names) {
      if (!read.contains(name) && !data::is_bookkeeping(name)) left_out.push_back(name);
    }
    for (const std::string& name : results) left_out.push_back(name + " (results)");
    if (chosen.size() < 2 && left_out.empty()) return;
    notice("{}: reading {}{}", place, data::listed(chosen),
           left_out.empty() ? "" : "; left out: " + data::listed(left_out));
  }

  const DataLocation& location_;
  std::optional<Use> use_;
  bool has_splits_ = false;
  bool has_subset_ = false;
};

}  // namespace

bool is_hub_dataset(const fs::path& folder, const std::string& typed) {
  const fs::path path = typed.substr(0, typed.find('@'));
  return is_hub_id(typed) && path.has_parent_path() && !is_folder(folder / path.parent_path()) &&
         data::without_extensions(path) == path && data::format_of(path) == data::Format::Unknown;
}

DataSource DataLocation::find(Use use) const {
  if (paths.empty()) throw InputError("--dataset is required");
  return Finder(*this, use).find_all();
}

std::optional<DataSource> DataLocation::own_validation() const {
  const DataSource found = Finder(*this, std::nullopt).find_all();
  return found.files.empty() ? std::nullopt : std::optional(found);
}

}  // namespace ferrule
