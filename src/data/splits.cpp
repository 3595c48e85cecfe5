#include "data/splits.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "core/error.h"
#include "data/columns.h"
#include "data/formats.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

// By the words that the datasets library takes for each.
std::string split_of_word(const std::string& word) {
  static const std::map<std::string, std::string> splits = {
      {"train", "train"}, {"training", "train"}, {"valid", "valid"},  {"validation", "valid"}, {"val", "valid"},
      {"dev", "valid"},   {"test", "test"},      {"testing", "test"}, {"eval", "test"},        {"evaluation", "test"}};
  const auto found = splits.find(word);
  return found != splits.end() ? found->second : "";
}

bool is_letter(char byte) { return std::isalpha(static_cast<unsigned char>(byte)) != 0 || (byte & 0x80) != 0; }

// Without numbers, and without the words that say nothing of its contents.
Names words_of(const fs::path& name) {
  static const std::set<std::string> fillers = {"",     "data",  "dataset", "set", "split",
                                                "part", "shard", "chunk",   "of",  "v"};
  Names words(1);
  for (const char byte : folded(without_extensions(name).string())) {
    if (is_letter(byte)) {
      words.back() += byte;
    } else {
      words.emplace_back();
    }
  }
  std::erase_if(words, [&](const std::string& word) { return fillers.contains(word); });
  return words;
}

bool contains_word(const std::string& name, const std::string& word) {
  const std::string text = '/' + folded(name) + '/';
  for (size_t at = text.find(word, 1); at < text.size() - 1; at = text.find(word, at + 1)) {
    if (!is_letter(text[at - 1]) && !is_letter(text[at + word.size()])) return true;
  }
  return false;
}

std::string stem_of(const std::string& name) { return folded(without_extensions(name).filename().string()); }
std::string folder_of(const fs::path& file) { return file.has_parent_path() ? file.parent_path().string() : "."; }
std::string extension_of(const std::string& name) { return folded(without_compression(name).extension().string()); }

// A file's name without the numbers of its shard, such as "train_sft".
std::string series_of(const std::string& name) {
  std::string stem = stem_of(name);
  if (const size_t of = stem.find("-of-"); of != std::string::npos) stem.erase(of);
  return stem.erase(stem.find_last_not_of("0123456789-_. ") + 1);
}

template <class Item, class Key>
Names distinct(const std::vector<Item>& items, const Key& key) {
  std::set<std::string> values;
  for (const Item& item : items) values.insert(std::invoke(key, item));
  return {values.begin(), values.end()};
}

template <class Item, class Test>
std::vector<Item> matching(const std::vector<Item>& items, const Test& test) {
  std::vector<Item> found;
  std::ranges::copy_if(items, std::back_inserter(found), test);
  return found;
}

}  // namespace

// A file's own name says more than its folder's, and a whole name more than a word in one.
Splits::File Splits::describe(const std::string& name) {
  File file{.name = name, .is_whole = false, .subset = folder_of(name)};
  for (fs::path path = name; path.has_relative_path(); path = path.parent_path()) {
    std::set<std::string> splits;
    std::string rest;
    for (const std::string& word : words_of(path.filename())) {
      const std::string split = split_of_word(word);
      split.empty() ? void(rest += word + ' ') : void(splits.insert(split));
    }
    file.rest += rest + '/';
    if (splits.size() != 1 || file.is_whole || (!rest.empty() && !file.split.empty())) continue;
    file.split = *splits.begin();
    file.is_whole = rest.empty();
    file.subset = folder_of(path);
  }
  return file;
}

Splits::Splits(Names names, const std::string& subset, std::string place, Origin origin)
    : place_(std::move(place)), origin_(origin) {
  std::ranges::sort(names);
  std::map<std::string, std::set<std::string>> splits_by_rest;
  for (const std::string& name : names) {
    if (!subset.empty() && !lies_in_subset(name, subset)) continue;
    const File& file = files_.emplace_back(describe(name));
    splits_by_rest[file.rest].insert(file.split);
  }
  if (files_.empty() && !subset.empty())
    throw InputError("{} has no subset '{}'; its folders are {}", place_, subset, listed(distinct(names, folder_of)));
  const Names splits = distinct(files_, &File::split);
  if (origin == Origin::Exported || (std::ranges::count(splits, "") == 0 && std::ranges::count(splits, "train") > 0))
    return;
  for (File& file : files_) {
    if (!file.is_whole && splits_by_rest[file.rest].size() == 1) file.split.clear();
  }
}

// valid.jsonl beside valid_hard.jsonl stands alone.
std::vector<Splits::File> Splits::named(const std::string& split) const {
  const std::string usual = split_of_word(folded(split));
  if (usual.empty()) return containing(folded(split));
  std::vector<File> whole = matching(files_, [&](const File& file) { return file.split == usual && file.is_whole; });
  return whole.empty() ? matching(files_, [&](const File& file) { return file.split == usual; }) : whole;
}

std::vector<Splits::File> Splits::containing(const std::string& word) const {
  auto found = matching(files_, [&](const File& file) { return stem_of(file.name) == word; });
  if (found.empty())
    found = matching(files_, [&](const File& file) { return contains_word(stem_of(file.name), word); });
  if (found.empty())
    found = matching(files_, [&](const File& file) { return contains_word(folder_of(file.name), word); });
  for (File& file : found) file.split = word;
  return found;
}

bool Splits::are_named() const {
  return std::ranges::any_of(files_, [](const File& file) { return !file.split.empty(); });
}

bool Splits::are_plain() const { return has("train") && std::ranges::all_of(files_, &File::is_whole); }

Names Splits::training_files() const {
  const std::vector<File> train = named("train");
  const bool holds_out = has("valid") || has("test");
  if (!train.empty() && (origin_ == Origin::Exported || (holds_out && train.front().is_whole)))
    return checked(train, "train");
  const Names rests = distinct(train, &File::rest);
  const Names extensions = distinct(train, [](const File& file) { return extension_of(file.name); });
  const auto is_trained = [&](const File& file) {
    if (!file.split.empty() || train.empty()) return file.split.empty() || file.split == "train";
    // all.csv beside all_train.csv and all_test.csv holds both. Notes and settings come as .txt and .json.
    const bool is_note = format_of(file.name) == Format::Text || extension_of(file.name) == ".json";
    return !(holds_out && std::ranges::binary_search(rests, file.rest)) &&
           (!is_note || std::ranges::binary_search(extensions, extension_of(file.name)));
  };
  return checked(matching(files_, is_trained), "train");
}

Names Splits::files_of(std::span<const std::string> splits) const {
  for (const std::string& split : splits) {
    if (has(split)) return checked(named(split), split);
  }
  if (split_of_word(folded(splits.front())) == "train") return training_files();
  return checked(containing(folded(splits.front())), splits.front());
}

Names Splits::checked(const std::vector<File>& files, const std::string& split) const {
  Names names = distinct(files, &File::name);
  if (files.empty()) {
    throw InputError("{} has no split '{}'; choose another with --split or --eval-split, or name a file. It has {}",
                     place_, split, listed(distinct(files_, &File::name)));
  }
  const bool is_exported = origin_ == Origin::Exported;
  const auto in_splits = matching(files, [&](const File& file) { return is_exported || !file.split.empty(); });
  if (const Names subsets = distinct(in_splits, &File::subset); subsets.size() > 1)
    throw InputError("{} has several subsets; choose one of {} with --subset", place_, listed(subsets));
  const auto is_text = [](const std::string& name) { return format_of(name) == Format::Text; };
  if (distinct(names, [](const std::string& name) { return without_extensions(name).string(); }).size() <
          names.size() ||
      (std::ranges::any_of(names, is_text) && !std::ranges::all_of(names, is_text))) {
    throw InputError("{} has files of several formats for '{}'; give each that is meant as a --dataset: {}", place_,
                     split, listed(names));
  }
  const auto shards = matching(files, [&](const File& file) {
    return !file.split.empty() && !file.is_whole &&
           (is_exported || stem_of(file.name).find("-of-") != std::string::npos);
  });
  if (const Names series = distinct(shards, [](const File& file) { return series_of(file.name); });
      series.size() > 1 && contains_word(series.front(), folded(split)))
    throw InputError("{} has several splits like '{}'; choose one of {} with --split", place_, split, listed(series));
  for (const std::string& name : names) check_readable(fs::path(place_) / name);  // before any of it is downloaded
  return names;
}

std::string split_named_by(const std::string& name) {
  const Names words = words_of(fs::path(name).filename());
  return words.size() == 1 ? split_of_word(words.front()) : "";
}

bool lies_in_subset(const std::string& name, const std::string& subset) {
  return ('/' + folder_of(name) + '/').find('/' + subset + '/') != std::string::npos;
}

std::string listed(std::span<const std::string> names) {
  constexpr size_t kLongest = 300;
  std::string text;
  for (size_t shown = 0; shown < names.size(); ++shown) {
    if (text.size() > kLongest) return format_text("{} and {} more", text, names.size() - shown);
    text += (text.empty() ? "" : ", ") + names[shown];
  }
  return text;
}

}  // namespace ferrule::data
