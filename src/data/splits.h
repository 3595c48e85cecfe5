#pragma once

#include <array>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace ferrule::data {

constexpr std::array kUsualSplits = {"train", "valid", "test"};

// The files of a folder or of a hub's data set, sorted into splits by their names: train.jsonl as mlx-lm has it, or
// data/train-00000-of-00002.parquet and test/0.csv as the hub has them. If no name has a split, all is `train`.
class Splits {
 public:
  // `names` are relative paths, `subset` is one of their folders or empty, and `origin` starts any InputError.
  Splits(std::vector<std::string> names, const std::string& subset, std::string origin);

  bool has(const std::string& split) const { return !candidates(split).empty(); }
  bool are_named() const;
  // Of the first of these splits that there is. Throws InputError that lists the choices if there is none, or if its
  // files are of several subsets or formats.
  std::vector<std::string> files_of(std::span<const std::string> splits) const;

 private:
  std::vector<std::string> candidates(const std::string& split) const;
  std::vector<std::string> named(const std::string& split) const;

  std::vector<std::string> names_;
  std::string origin_;
};

// The files at any depth that are in a format of data sets and are not hidden: relative, and in order.
std::vector<std::string> data_files_in(const std::filesystem::path& folder);
// Whether they are named only train, valid and test, as mlx-lm has them.
bool are_plain_splits(std::span<const std::string> names);

}  // namespace ferrule::data
