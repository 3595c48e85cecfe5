#include "data/splits.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <set>

#include "core/error.h"
#include "data/columns.h"
#include "data/record_file.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;

// The words that the datasets library takes for each split.
std::vector<std::string> words_for(const std::string& split) {
  static const std::array<std::vector<std::string>, 3> usual = {
      {{"train", "training"}, {"valid", "validation", "val", "dev"}, {"test", "testing", "eval", "evaluation"}}};
  const auto* const found =
      std::ranges::find_if(usual, [&](const auto& words) { return std::ranges::count(words, folded(split)) > 0; });
  return found != usual.end() ? *found : std::vector{folded(split)};
}

bool names_split(const std::string& name, const std::string& split) {
  const std::string text = '/' + folded(name) + '/';
  const auto is_letter = [&](size_t at) { return std::isalpha(static_cast<unsigned char>(text[at])) != 0; };
  return std::ranges::any_of(words_for(split), [&](const std::string& word) {
    for (size_t at = text.find(word, 1); at < text.size() - 1; at = text.find(word, at + 1)) {
      if (!is_letter(at - 1) && !is_letter(at + word.size())) return true;
    }
    return false;
  });
}

// A file's name without its extension and the numbers of its shard, such as "train_sft".
std::string series_of(const fs::path& file) {
  std::string name = folded(file.stem().string());
  if (const size_t of = name.find("-of-"); of != std::string::npos) name.erase(of);
  return name.erase(name.find_last_not_of("0123456789-_. ") + 1);
}

bool is_hidden(const fs::path& name) {
  return std::ranges::any_of(name, [](const fs::path& part) { return part.string().starts_with('.'); });
}

bool holds_no_records(const std::string& name) {
  static const std::set<std::string> notes = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json",
                                              "state.json",        "config.json",        "license.txt",
                                              "readme.txt",        "requirements.txt"};
  const fs::path file = folded(name);
  return format_of(file) == Format::Unknown || is_hidden(file) || file.extension() == ".md" ||
         notes.contains(file.filename().string());
}

template <class Key>
std::set<std::string> distinct(const std::vector<std::string>& names, const Key& key) {
  std::set<std::string> values;
  for (const std::string& name : names) values.insert(key(fs::path(name)));
  return values;
}

std::string listed(const auto& names) {
  std::string text;
  for (const std::string& name : names) {
    if (text.size() > 300) return text + ", ...";
    text += (text.empty() ? "" : ", ") + name;
  }
  return text;
}

std::string folder_of(const fs::path& file) { return file.has_parent_path() ? file.parent_path().string() : "."; }

}  // namespace

Splits::Splits(std::vector<std::string> names, const std::string& subset, std::string origin)
    : names_(std::move(names)), origin_(std::move(origin)) {
  std::erase_if(names_, holds_no_records);
  std::ranges::sort(names_);
  if (names_.empty()) throw InputError("{} holds no .jsonl, .json, .csv, .tsv, .parquet or .txt file", origin_);
  if (subset.empty()) return;
  const std::set<std::string> folders = distinct(names_, folder_of);
  std::erase_if(names_, [&](const std::string& name) {
    return ('/' + folder_of(name) + '/').find('/' + subset + '/') == std::string::npos;
  });
  if (names_.empty()) throw InputError("{} has no subset '{}'; its folders are {}", origin_, subset, listed(folders));
}

std::vector<std::string> Splits::named(const std::string& split) const {
  const auto matching = [&](const auto& test) {
    std::vector<std::string> found;
    std::ranges::copy_if(names_, std::back_inserter(found), test);
    return found;
  };
  // train.jsonl beside train_small.jsonl stands alone, and a file's own name says more than its folder's.
  const std::vector<std::string> words = words_for(split);
  auto found = matching([&](const fs::path& file) { return std::ranges::count(words, folded(file.stem().string())); });
  if (found.empty()) found = matching([&](const fs::path& file) { return names_split(file.stem().string(), split); });
  if (found.empty()) found = matching([&](const fs::path& file) { return names_split(folder_of(file), split); });
  return found;
}

bool Splits::are_named() const {
  return std::ranges::any_of(kUsualSplits, [&](const char* split) { return !named(split).empty(); });
}

std::vector<std::string> Splits::candidates(const std::string& split) const {
  return split == "train" && !are_named() ? names_ : named(split);
}

std::vector<std::string> Splits::files_of(std::span<const std::string> splits) const {
  const auto split = std::ranges::find_if(splits, [&](const std::string& name) { return has(name); });
  if (split == splits.end()) {
    throw InputError("{} has no split '{}'; choose another with --split or --eval-split, or name a file. It has {}",
                     origin_, splits.front(), listed(names_));
  }
  std::vector<std::string> files = candidates(*split);
  if (const auto folders = distinct(files, folder_of); folders.size() > 1)
    throw InputError("{} has several subsets; choose one of {} with --subset", origin_, listed(folders));
  if (distinct(files, [](const fs::path& file) { return folded(file.extension().string()); }).size() > 1)
    throw InputError("{} has files of several formats for '{}'; name one of {}", origin_, *split, listed(files));
  if (const auto series = distinct(files, series_of); series.size() > 1 && names_split(*series.begin(), *split))
    throw InputError("{} has several splits like '{}'; choose one of {} with --split", origin_, *split, listed(series));
  check_readable(fs::path(origin_) / files.front());  // before any of it is downloaded
  return files;
}

std::vector<std::string> data_files_in(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const fs::path name = entry.path().lexically_relative(folder);
    if (format_of(name) != Format::Unknown && !is_hidden(name) && entry.is_regular_file()) files.push_back(name);
  }
  std::ranges::sort(files);
  return {files.begin(), files.end()};
}

bool are_plain_splits(std::span<const std::string> names) {
  const auto is_split = [](const fs::path& file) {
    return std::ranges::count(kUsualSplits, words_for(file.stem().string()).front()) > 0;
  };
  return std::ranges::any_of(names, is_split) && std::ranges::all_of(names, [&](const std::string& name) {
           return is_split(name) || folded(fs::path(name).stem().string()) == "readme";
         });
}

}  // namespace ferrule::data
