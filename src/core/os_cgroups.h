#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

// Linux's files on this process, and the limits that its control groups set, in both versions of their hierarchy.
namespace ferrule::os {

// What follows `label` on the first line of a kernel file that starts with it.
std::string field_of(const std::filesystem::path& file, std::string_view label = "");
// 0 where the field is absent or no number, such as a limit of "max".
size_t number_of(const std::filesystem::path& file, std::string_view label = "");

// Both give SIZE_MAX where no group sets a limit. `root` is the folder that holds proc and sys.
size_t cgroup_available_memory(const std::filesystem::path& root = "/");
size_t cgroup_cores(const std::filesystem::path& root = "/");

}  // namespace ferrule::os
