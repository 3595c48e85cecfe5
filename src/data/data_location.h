#pragma once

#include <optional>
#include <string>

#include "data/dataset.h"
#include "hub/hub.h"

namespace ferrule {

// Finds the files that paths or hub ids stand for, and downloads those that are missing.
struct DataLocation {
  // Which split of a folder or of a hub's data set is meant, unless `split` says.
  enum class Use : uint8_t { Training, Validation, Test };

  std::vector<std::string> paths;  // their records are joined
  std::filesystem::path output;    // of the job; what lies in it is never read as data
  std::string subset;
  std::string split;
  bool is_corpus = false;  // then a folder is read whole, unless all its names are those of splits
  DownloadProgress on_download;
  std::vector<std::filesystem::path> further_outputs;  // files or folders that the job writes elsewhere

  // It says which files of a folder it leaves out.
  DataSource find(Use use) const;
  // The validation splits of those that have one.
  std::optional<DataSource> own_validation() const;
};

// Whether it is a hub id rather than a mistyped path from that folder, which must not be sent to the hub.
bool is_hub_dataset(const std::filesystem::path& folder, const std::string& typed);

}  // namespace ferrule
