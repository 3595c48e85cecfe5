#include "core/os_proc.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

namespace ferrule::os {

std::string field_of(const std::filesystem::path& file, std::string_view label) {
  std::ifstream stream(file);
  for (std::string line; std::getline(stream, line);) {
    if (line.starts_with(label)) return line.substr(label.size());
  }
  return "";
}

size_t number_of(const std::filesystem::path& file, std::string_view label) {
  return static_cast<size_t>(std::max(0LL, std::strtoll(field_of(file, label).c_str(), nullptr, 10)));
}

}  // namespace ferrule::os
