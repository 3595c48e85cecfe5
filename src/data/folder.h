#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

// Which files of a folder may hold records.
namespace ferrule::data {

struct Listing {
  std::vector<std::string> names;    // relative, and in order
  std::vector<std::string> results;  // the folders and files of a run, a model or token shards
};

// The files at any depth, but for those that are hidden, and those that a job wrote or will write to `outputs`.
Listing list_folder(const std::filesystem::path& folder, std::span<const std::filesystem::path> outputs);

// What a system or a library keeps beside data, and nobody would miss: hidden files, Excel's locks, and the state and
// caches of the datasets library.
bool is_bookkeeping(const std::filesystem::path& name);
// Whether it is in a format of data sets. A README and the like count only as the documents of a corpus.
bool may_hold_records(const std::filesystem::path& name, bool as_documents);

}  // namespace ferrule::data
