#pragma once

#include <yaml-cpp/yaml.h>

#include <string>
#include <vector>

#include "settings/table.h"

namespace ferrule::settings {

// A value as a flag takes it: a list is joined by commas.
std::string yaml_text(const YAML::Node& node);

// What the setting is to be given, in turn. One that may be repeated takes a list, or a mapping of KEY=VALUE.
std::vector<std::string> yaml_values(const Setting& setting, const YAML::Node& node);

}  // namespace ferrule::settings
