#pragma once

#include <optional>
#include <span>
#include <string>

#include "settings/table.h"

namespace ferrule::settings {

// Sets a table's settings from flags. If those ask for help, it sets none and returns the text. Throws InputError.
std::optional<std::string> parse_flags(Table& table, std::span<const std::string> arguments, const std::string& command,
                                       const std::string& summary = "");

}  // namespace ferrule::settings
