#pragma once

#include <cstddef>
#include <filesystem>

// The limits that Linux's control groups set on this process, in both versions of their hierarchy.
namespace ferrule::os {

// Both give SIZE_MAX where no group sets a limit. `root` is the folder that holds proc and sys.
size_t cgroup_available_memory(const std::filesystem::path& root = "/");
size_t cgroup_cores(const std::filesystem::path& root = "/");

}  // namespace ferrule::os
