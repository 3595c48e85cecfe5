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

// With any that are missing above it. Throws InputError, since the user chose the place.
void create_folder(const std::filesystem::path& folder);
// Creates it, and keeps other processes out while the file is open. Throws `refusal` as an InputError if one is in.
os::File lock_folder(const std::filesystem::path& folder, const std::string& refusal);

}  // namespace ferrule
