#pragma once

#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>

#include "core/os.h"
#include "workers/folder_version.h"

namespace ferrule::workers {

// A server's copies of files that it serves, which outlast whatever is done to the originals. Several threads may use
// it at once, and several servers one root.
class PrivateCopies {
 public:
  // The folder is removed with its last owner.
  using Folder = std::shared_ptr<const std::filesystem::path>;

  // Removes what killed servers have left there. With an empty root, nothing is copied.
  explicit PrivateCopies(std::filesystem::path root);
  PrivateCopies(const PrivateCopies&) = delete;
  PrivateCopies& operator=(const PrivateCopies&) = delete;
  ~PrivateCopies();

  // Null if the files are no longer that version, or cannot be copied, which it logs.
  Folder copy(const FolderVersion& files);

 private:
  std::filesystem::path next_folder();

  const std::filesystem::path root_;
  std::mutex mutex_;
  std::filesystem::path own_;
  std::optional<os::File> lock_;  // beside `own_`, which it shows to be in use
  size_t copies_ = 0;
};

}  // namespace ferrule::workers
