#include "core/os_cgroups.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <vector>

#include "core/os_proc.h"

namespace ferrule::os {
namespace {

namespace fs = std::filesystem;

// The process's cgroup and its ancestors; the limits of all apply.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream stream(root / "proc/self/cgroup");
  for (std::string line; std::getline(stream, line);) {
    const size_t first = line.find(':') + 1;
    const size_t second = line.find(':', first);
    const std::string controllers = line.substr(first, second - first);
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    const fs::path top = root / "sys/fs/cgroup" / controllers;
    for (auto group = fs::path(line.substr(second + 1)).relative_path();; group = group.parent_path()) {
      folders.push_back(top / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace

size_t cgroup_available_memory(const fs::path& root) {
  size_t available = SIZE_MAX;
  const auto bound = [&](size_t limit, size_t used) {
    if (limit > 0) available = std::min(available, limit - std::min(limit, used));
  };
  for (const auto& group : cgroup_folders(root, "memory")) {
    // The group's use includes cached files, which the kernel gives up on demand.
    const auto used = [&](const char* counter, const std::string& prefix) {
      const size_t all = number_of(group / counter);
      const size_t cached = number_of(group / "memory.stat", prefix + "inactive_file ") +
                            number_of(group / "memory.stat", prefix + "active_file ");
      return all - std::min(all, cached);
    };
    const size_t current = used("memory.current", "");
    bound(number_of(group / "memory.max"), current);
    // Past this one the group is throttled, so that a job which fits its memory.max may still stand still.
    bound(number_of(group / "memory.high"), current);
    bound(number_of(group / "memory.limit_in_bytes"), used("memory.usage_in_bytes", "total_"));
  }
  return available;
}

size_t cgroup_cores(const fs::path& root) {
  size_t count = SIZE_MAX;
  const auto bound = [&](size_t quota, size_t period) {
    if (quota > 0 && period > 0) count = std::min(count, std::max<size_t>(1, quota / period));
  };
  for (const auto& group : cgroup_folders(root, "cpu")) {
    const size_t quota = number_of(group / "cpu.max");
    bound(quota, number_of(group / "cpu.max", std::to_string(quota) + ' '));
    bound(number_of(group / "cpu.cfs_quota_us"), number_of(group / "cpu.cfs_period_us"));
  }
  return count;
}

}  // namespace ferrule::os
