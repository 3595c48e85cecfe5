#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>
#ifndef __APPLE__
#include <malloc.h>
#endif

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "core/process_limits.h"

namespace ferrule::os {
namespace {

size_t left_of(int resource, size_t used) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return SIZE_MAX;
  return limit.rlim_cur - std::min<size_t>(limit.rlim_cur, used);
}

size_t stack_bytes() {
  pthread_attr_t defaults;
  size_t bytes = 0;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &bytes);
  pthread_attr_destroy(&defaults);
  return bytes;
}

}  // namespace

size_t spare_descriptors() {
  std::error_code ignored;
  const std::filesystem::directory_iterator open("/dev/fd", ignored);
  return left_of(RLIMIT_NOFILE, static_cast<size_t>(std::distance(open, {})));
}

size_t spare_threads() {
#ifdef __APPLE__
  return SIZE_MAX;  // it enforces neither limit on threads
#else
  size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const size_t mapped = pages * static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t bytes = std::min(left_of(RLIMIT_AS, mapped), left_of(RLIMIT_DATA, mapped));
  return std::min(bytes == SIZE_MAX ? SIZE_MAX : bytes / stack_bytes(), left_of(RLIMIT_NPROC, 0));
#endif
}

void fit_heap_to_limits() {
#ifndef __APPLE__
  if (left_of(RLIMIT_AS, 0) != SIZE_MAX) mallopt(M_ARENA_MAX, 1);
#endif
}

}  // namespace ferrule::os
