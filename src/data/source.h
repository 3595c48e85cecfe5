#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace ferrule {

// Where a data set's records are: in files, in one folder of token shards, or in memory.
struct DataSource {
  std::string name;  // as the user gave it
  // A path may lead into an archive or a workbook, as "data.zip/train.csv" and "book.xlsx/Sheet2" do.
  std::vector<std::filesystem::path> files;
  std::span<const std::string> held;  // JSON objects, which must outlive it
  bool is_corpus = false;             // a file of prose is then one record by default, and not one for each line

  static DataSource of_file(const std::filesystem::path& path) { return {path.string(), {path}}; }
};

}  // namespace ferrule
