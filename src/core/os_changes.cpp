#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/file_changes.h"

namespace ferrule::os {
namespace {

int64_t nanoseconds(const timespec& time) { return int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec; }

#ifdef __APPLE__
int64_t time_written(const struct stat& status) { return nanoseconds(status.st_mtimespec); }
int64_t time_changed(const struct stat& status) { return nanoseconds(status.st_ctimespec); }
#else
int64_t time_written(const struct stat& status) { return nanoseconds(status.st_mtim); }
int64_t time_changed(const struct stat& status) { return nanoseconds(status.st_ctim); }
#endif

}  // namespace

std::string stamp_of(const std::filesystem::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return "";
  return format_text("{} {} {}", status.st_ino, status.st_size, time_changed(status));
}

WatchedFile::WatchedFile(std::filesystem::path path)
    : path_(std::move(path)), descriptor_(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) throw InputError("cannot open {}: {}", path_.string(), std::generic_category().message(errno));
  first_ = state();
}

WatchedFile::~WatchedFile() { close(descriptor_); }

WatchedFile::State WatchedFile::state() const {
  struct stat own{};
  struct stat at_path{};
  if (fstat(descriptor_, &own) != 0) return {.size = -1};
  const bool in_place = stat(path_.c_str(), &at_path) == 0 && at_path.st_ino == own.st_ino;
  return {own.st_size, time_written(own), time_changed(own),
          format_text("{} {} {} {} {}", in_place, own.st_nlink, own.st_mode, own.st_uid, own.st_gid)};
}

bool WatchedFile::was_written() const {
  const State now = state();
  // A writer can set the time of modification back, but not the time of change.
  return now.size != first_.size || now.written != first_.written ||
         (now.changed != first_.changed && now.metadata == first_.metadata);
}

}  // namespace ferrule::os
