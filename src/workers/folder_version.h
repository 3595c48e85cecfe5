#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "core/error.h"

namespace ferrule::workers {

// The files of a loaded model or adapter are no longer those that it was loaded from.
class FilesChanged : public Error {
 public:
  explicit FilesChanged(const std::filesystem::path& file) : Error("{} has changed or is gone", file.string()) {}
};

// The files of a model or an adapter as they were at one moment.
struct FolderVersion {
  enum class Part : uint8_t {
    Text,     // all but the weights
    Weights,  // with the index of their shards
    Worker,   // all but the chat template and the generation settings, which only the server uses
  };

  std::string folder;                         // empty for none
  std::map<std::string, std::string> stamps;  // by name; that of an absent file is empty
  std::string copy;                           // a folder that keeps the files of this version, if there is one

  // `chat_template` is a file that takes the place of the folder's, or empty.
  static FolderVersion of_model(const std::filesystem::path& folder, const std::filesystem::path& chat_template);
  static FolderVersion of_adapter(const std::filesystem::path& folder);

  FolderVersion only(Part part) const;
  bool has_any_file() const;
  // The first that has been written, replaced, added or removed since.
  std::optional<std::filesystem::path> changed_file() const;
  void require_unchanged() const;
  // Calls `use` with the folder. If that turns out to have changed, it calls it with the copy, or throws FilesChanged.
  void read(const std::function<void(const std::filesystem::path& folder)>& use) const;

  bool operator==(const FolderVersion& other) const { return folder == other.folder && stamps == other.stamps; }
  void fields(auto& io) { io(folder, stamps, copy); }
};

}  // namespace ferrule::workers
