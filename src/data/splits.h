#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace ferrule::data {

constexpr std::array kUsualSplits = {"train", "valid", "test"};

// The files of a folder, an archive or a hub's data set, or the sheets of a workbook, sorted into splits by their
// names: train.jsonl as mlx-lm has it, or data/train-00000-of-00002.parquet and test/0.csv as the hub has them.
//
// A name that only contains such a word, as driver-training.jsonl does, belongs to that split only if the other names
// bear that out: one differs from it in just that word, or all have such a word.
class Splits {
 public:
  enum class Origin : uint8_t {
    Typed,     // by people, so a name without a split may still be one to train on
    Exported,  // by a program or the hub, which name every split and keep subsets in folders
  };

  // `names` are relative paths, `subset` is one of their folders or empty, and `place` starts any InputError.
  Splits(std::vector<std::string> names, const std::string& subset, std::string place, Origin origin = Origin::Typed);

  bool has(const std::string& split) const { return !named(split).empty(); }
  bool are_named() const;
  // Whether every name is that of a split, and one is `train`.
  bool are_plain() const;

  // These throw InputError that lists the choices if there are no such files, if they are of several subsets, or if
  // they would hold the same records twice.
  // All that is not held out. Beside a whole `train` and a held-out split, other files may be what those were made
  // from, and are left out.
  std::vector<std::string> training_files() const;
  // Of the first of these splits that there is.
  std::vector<std::string> files_of(std::span<const std::string> splits) const;

 private:
  struct File {
    std::string name;
    std::string split;   // one of the usual three, or empty
    bool is_whole;       // its name or a folder's says nothing but the split
    std::string subset;  // the folder that holds that name
    std::string rest;    // its other words
  };

  static File describe(const std::string& name);
  std::vector<File> named(const std::string& split) const;
  std::vector<File> containing(const std::string& word) const;
  std::vector<std::string> checked(const std::vector<File>& files, const std::string& split) const;

  std::vector<File> files_;
  std::string place_;
  Origin origin_;
};

// "train", "valid" or "test" if a file's name says that and nothing else, and else empty.
std::string split_named_by(const std::string& name);
// Whether one of these folders is the subset.
bool lies_in_subset(const std::string& name, const std::string& subset);
// Joined by commas, and cut if that is long.
std::string listed(std::span<const std::string> names);

}  // namespace ferrule::data
