#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "core/os.h"
#include "hub/hub.h"
#include "hub/hub_client.h"

namespace ferrule {

// One repository in the cache that huggingface_hub keeps: content in blobs/TAG, links to it in snapshots/COMMIT/,
// and a revision's commit in refs/. For this layer only.
class HubCache {
 public:
  HubCache(const HubSettings& settings, RepoId repo);

  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  // The commit that the revision had when it was last downloaded.
  std::optional<std::string> known_commit() const;
  void remember_commit(const std::string& commit) const;
  // All files of that commit. Without the hub, nothing else tells whether a split of a data set is whole.
  std::optional<RepoListing> known_listing() const;
  void remember_listing(const RepoListing& listing) const;
  // Makes sure that the snapshot has the file. Other processes may be doing the same.
  void fetch(HubClient& hub, const std::string& commit, const std::string& name,
             const DownloadProgress& progress) const;

 private:
  os::File lock(const std::string& tag, const std::string& subject) const;
  uint64_t bytes_on_the_way(const std::string& tag) const;

  const HubSettings& settings_;
  RepoId repo_;
  std::filesystem::path folder_;
};

}  // namespace ferrule
