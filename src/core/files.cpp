#include "core/files.h"

#include <array>
#include <utility>

namespace ferrule {

std::string read_file(const std::filesystem::path& path) {
  os::File file(path, os::File::Mode::Read);
  std::string text;
  std::array<char, 1 << 16> block{};
  while (const size_t count = file.read_some(std::as_writable_bytes(std::span(block))))
    text.append(block.data(), count);
  return text;
}

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)), partial_(path_.string() + ".partial", os::File::Mode::Replace) {}

AtomicFile::~AtomicFile() {
  std::error_code ignored;
  std::filesystem::remove(partial_.path(), ignored);
}

void AtomicFile::commit() {
  partial_.sync();
  std::filesystem::rename(partial_.path(), path_);
  os::sync_folder(path_.parent_path());
}

void write_file(const std::filesystem::path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

}  // namespace ferrule
