#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace ferrule::data {

// A folder that keeps corpora as a tokenizer encodes them, each in a folder of shards.
class TokenCache {
 public:
  // The folder of each corpus is named by a hash.
  static bool is_entry_name(const std::string& name);

  TokenCache(std::filesystem::path folder, std::filesystem::path tokenizer_folder, DataOptions options);

  // The folder that holds a corpus's tokens. It is written, whole or not at all, only if these very files have not been
  // tokenized before. Each text ends with the tokenizer's stop token. `label` says how the corpus was asked for, and so
  // stays the same when its files change.
  std::filesystem::path tokenize_once(const DataSource& corpus, const std::string& label);
  // Counts a folder of shards as in use.
  void keep(const std::filesystem::path& shards) { kept_.push_back(shards); }

  // Both leave what is in use, and whatever the cache did not write. For a cache that other runs share: removes the
  // tokens of earlier versions of these corpora.
  void remove_outdated() const { remove_others(false); }
  // For a run's own cache.
  void remove_unused() const { remove_others(true); }

 private:
  void remove_others(bool all) const;

  std::filesystem::path folder_;
  std::filesystem::path tokenizer_folder_;
  DataOptions options_;
  std::vector<std::filesystem::path> kept_;
  std::vector<std::string> corpora_;  // the identities of those that were asked for
};

}  // namespace ferrule::data
