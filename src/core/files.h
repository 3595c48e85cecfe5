#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <string_view>

#include "core/os.h"

namespace ferrule {

std::string read_file(const std::filesystem::path& path);
// For the files that a model brings. A pipe, a device or a file of more than `limit` bytes is refused unread.
std::string read_regular_file(const std::filesystem::path& path, size_t limit);

// Written beside its place, then synced and renamed by commit(). Without that the old file stays as it was.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes) { partial_.write(bytes); }
  void write(std::string_view text) { partial_.write(text); }
  void commit();

 private:
  std::filesystem::path path_;
  os::File partial_;
};

// Replaces the file whole or not at all.
void write_file(const std::filesystem::path& path, std::string_view text);

}  // namespace ferrule
