#include "settings/yaml.h"

#include <algorithm>
#include <map>

#include "core/error.h"

namespace ferrule::settings {

std::string yaml_text(const YAML::Node& node) {
  if (node.IsSequence()) {
    std::string joined;
    for (const YAML::Node& item : node) joined.append(joined.empty() ? "" : ",").append(item.as<std::string>());
    return joined;
  }
  if (!node.IsScalar()) throw InputError("it must be a value or a list of values");
  const std::string& text = node.Scalar();
  // YAML also spells these yes, True and so on. "on" and "off" are values of --compile.
  if (bool flag = false; node.Tag() == "?" && text.size() > 1 && text != "on" && text != "off" &&
                         YAML::convert<bool>::decode(node, flag)) {
    return flag ? "true" : "false";
  }
  return text;
}

std::vector<std::string> yaml_values(const Setting& setting, const YAML::Node& node) {
  std::vector<std::string> values;
  if (setting.takes == Takes::Repeated && node.IsSequence()) {
    for (const YAML::Node& item : node) {
      if (!item.IsScalar()) throw InputError("{} takes a value or a list of values", setting.flag());
      values.push_back(item.Scalar());
    }
  } else if (setting.takes == Takes::Repeated && node.IsMap() && setting.label == "KEY=VALUE") {
    // In the order of the keys, so that moving a line does not make it another run.
    std::map<std::string, std::string> entries;
    for (const auto& entry : node) {
      auto key = entry.first.as<std::string>();
      std::ranges::replace(key, '-', '_');
      if (!entries.emplace(key, yaml_text(entry.second)).second) throw InputError("{} is given twice", key);
    }
    for (const auto& [key, value] : entries) values.push_back(key + '=' + value);
  } else if (setting.path != Path::None && node.IsSequence() && node.size() != 1) {
    throw InputError("{} takes one path, not a list", setting.flag());
  } else {
    values.push_back(yaml_text(node));
  }
  return values;
}

}  // namespace ferrule::settings
