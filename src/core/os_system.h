#pragma once

#include <filesystem>
#include <string>

namespace ferrule::os {

// Such as "macOS 15.5 (24F74)" or "Linux 6.8.0-60-generic".
std::string system_version();

// Ferrule's own, in $XDG_CACHE_HOME or ~/.cache. It need not exist.
std::filesystem::path cache_folder();

}  // namespace ferrule::os
