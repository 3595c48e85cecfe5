#include "core/files.h"

#include <array>
#include <utility>

#include "core/error.h"

namespace ferrule {

std::string read_file(const std::filesystem::path& path) {
  os::File file(path, os::File::Mode::Read);
  std::string text;
  std::array<char, 1 << 16> block{};
  while (const size_t count = file.read_some(std::as_writable_bytes(std::span(block))))
    text.append(block.data(), count);
  return text;
}

std::string read_regular_file(const std::filesystem::path& path, size_t limit) {
  std::error_code ignored;
  if (const auto status = std::filesystem::status(path, ignored); exists(status) && !is_regular_file(status)) {
    throw InputError("{} is not a regular file", path.string());
  }
  const os::File file(path, os::File::Mode::Read);
  const uint64_t size = file.size();
  if (size > limit) {
    throw InputError("{} has {}, over the limit of {} for such a file; check that it is the right one", path.string(),
                     format_bytes(size), format_bytes(limit));
  }
  std::string text(size, '\0');
  file.read_at(0, std::as_writable_bytes(std::span(text)));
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

void create_folder(const std::filesystem::path& folder) {
  std::error_code failure;
  std::filesystem::create_directories(folder, failure);
  if (failure) throw InputError("cannot create {}: {}", folder.string(), failure.message());
}

os::File lock_folder(const std::filesystem::path& folder, const std::string& refusal) {
  create_folder(folder);
  os::File lock(folder / ".lock", os::File::Mode::Append);
  if (!lock.try_lock()) throw InputError("{}", refusal);
  return lock;
}

}  // namespace ferrule
