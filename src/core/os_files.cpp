#include "core/os_files.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

namespace ferrule::os {

namespace fs = std::filesystem;

void fill_closed_streams() {
  // open() gives the lowest free descriptor.
  int descriptor = open("/dev/null", O_RDWR);
  while (descriptor >= 0 && descriptor <= STDERR_FILENO) descriptor = open("/dev/null", O_RDWR);
  if (descriptor >= 0) close(descriptor);
}

std::error_code allocate_file(const fs::path& path, uint64_t bytes) {
  const int descriptor = open(path.c_str(), O_CLOEXEC | O_WRONLY | O_CREAT | O_TRUNC, 0666);
  if (descriptor < 0) return {errno, std::generic_category()};
#ifdef __APPLE__
  fstore_t store{.fst_flags = F_ALLOCATEALL, .fst_posmode = F_PEOFPOSMODE, .fst_length = static_cast<off_t>(bytes)};
  const bool done = fcntl(descriptor, F_PREALLOCATE, &store) == 0 && ftruncate(descriptor, store.fst_length) == 0;
  const int failure = done ? 0 : errno;
#else
  int failure = EINTR;
  while (failure == EINTR) failure = posix_fallocate(descriptor, 0, static_cast<off_t>(bytes));
#endif
  close(descriptor);
  return {failure, std::generic_category()};
}

bool is_stream(const fs::path& path) {
  std::error_code ignored;
  const std::string name = fs::absolute(path, ignored).lexically_normal().string();
  return fs::is_other(path, ignored) || name == "/dev/stdin" || name.starts_with("/dev/fd/") ||
         name.starts_with("/proc/self/fd/");
}

}  // namespace ferrule::os
