#pragma once

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

// Reading Linux's text files in /proc and /sys.
namespace ferrule::os {

// What follows `label` on the file's first line that starts with it.
std::string field_of(const std::filesystem::path& file, std::string_view label = "");
// 0 where the field is absent or no number, such as a limit of "max".
size_t number_of(const std::filesystem::path& file, std::string_view label = "");

}  // namespace ferrule::os
