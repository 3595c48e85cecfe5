#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

// Telling whether a file has changed.
namespace ferrule::os {

// Differs whenever the path leads to another file, or that has been written to. Empty if it leads to none.
std::string stamp_of(const std::filesystem::path& path);

// The file that a path led to when this was made. To rename, replace or remove it leaves its bytes as they are.
class WatchedFile {
 public:
  // Throws InputError if it cannot be opened.
  explicit WatchedFile(std::filesystem::path path);
  WatchedFile(const WatchedFile&) = delete;
  WatchedFile& operator=(const WatchedFile&) = delete;
  ~WatchedFile();

  const std::filesystem::path& path() const { return path_; }
  // Any thread may call it.
  bool was_written() const;

 private:
  struct State {
    int64_t size = 0;
    int64_t written = 0;  // both in nanoseconds
    int64_t changed = 0;
    std::string metadata;  // all else that moves the time of change
  };

  State state() const;

  std::filesystem::path path_;
  int descriptor_;
  State first_;
};

}  // namespace ferrule::os
