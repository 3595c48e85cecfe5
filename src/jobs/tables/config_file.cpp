#include "jobs/tables/config_file.h"

#include <map>
#include <set>

#include "core/error.h"
#include "core/files.h"
#include "settings/yaml.h"

namespace ferrule {
namespace {

using settings::Setting;
using settings::Table;
using settings::yaml_text;

// pMetal's keys that are not spelled like the flag.
const std::map<std::string, std::string>& renamed_keys() {
  static const std::map<std::string, std::string> keys = {
      {"model.model_id", "--model"},
      {"lora.r", "--lora-r"},
      {"lora.alpha", "--lora-alpha"},
      {"lora.dropout", "--lora-dropout"},
      {"dataset.dataset_id", "--dataset"},
      {"training.num_epochs", "--epochs"},
      {"training.lr_scheduler", "--lr-schedule"},
      {"training.embedding_learning_rate", "--embedding-lr"},
      {"training.cosine_num_restarts", "--lr-cycles"},
      {"training.polynomial_power", "--lr-power"},
      {"training.output_dir", "--output"},
  };
  return keys;
}

// pMetal's keys without a flag, and the value that asks for nothing that we lack. An empty one allows any.
const std::map<std::string, std::string>& flagless_keys() {
  static const std::map<std::string, std::string> keys = {
      {"model.use_flash_attention", ""},  {"model.revision", "main"},   {"lora.bias", "none"},
      {"lora.init_lora_weights", "true"}, {"training.use_packing", ""}, {"training.gradient_checkpointing", ""},
  };
  return keys;
}

void set_unless_typed(Setting& setting, const std::vector<std::string>& values) {
  if (setting.origin == Setting::Origin::CommandLine) return;
  for (const std::string& value : values) setting.assign(value, Setting::Origin::File);
}

void apply_setting(const std::string& section, const std::string& key, const YAML::Node& node, Table& table) {
  if (node.IsNull()) return;
  const std::string path = section.empty() ? key : section + '.' + key;
  if (const auto flagless = flagless_keys().find(path); flagless != flagless_keys().end()) {
    if (!flagless->second.empty() && yaml_text(node) != flagless->second)
      throw InputError("only {} is supported", flagless->second);
    return;
  }
  const std::string value = node.IsScalar() ? yaml_text(node) : "";
  // Every file from pMetal's template has these defaults, and none of them asks for anything.
  if ((path == "dataset.text_column" && value == "text") || (path == "dataset.split" && value == "train") ||
      (path == "model.device" && value == "gpu"))
    return;
  if (key == "shuffle") {
    if (value != "true" && value != "false") throw InputError("it must be true or false");
    return set_unless_typed(table.at("--no-shuffle"), {value == "true" ? "false" : "true"});
  }
  const auto renamed = renamed_keys().find(path);
  const std::string flag = renamed != renamed_keys().end() ? renamed->second : settings::flag_of_key(key);
  Setting* setting = table.find(flag);
  if (setting == nullptr || flag == "--config" || flag == "--json")
    throw InputError("this command has no such setting");
  set_unless_typed(*setting, yaml_values(*setting, node));
}

void apply_section(const std::string& file, const std::string& section, const YAML::Node& entries, Table& table) {
  static const std::set<std::string> sections = {"model", "lora", "training", "dataset"};
  std::set<std::string> seen;
  for (const auto& entry : entries) {
    const auto key = entry.first.as<std::string>();
    const auto where = format_text("{}, line {}: {}", file, entry.first.Mark().line + 1, key);
    if (!seen.insert(key).second) throw InputError("{} is given twice", where);
    if (section.empty() && entry.second.IsMap() && sections.contains(key)) {
      apply_section(file, key, entry.second, table);
      continue;
    }
    try {
      apply_setting(section, key, entry.second, table);
    } catch (const InputError& error) {
      throw InputError("{}: {}", where, error.what());
    }
  }
}

}  // namespace

void apply_config_file(const std::string& path, Table& table) {
  try {
    const YAML::Node root = YAML::Load(read_file(path));
    if (!root.IsMap()) throw InputError("{} must be a YAML mapping of settings", path);
    apply_section(path, "", root, table);
  } catch (const YAML::Exception& error) {
    throw InputError("{}, line {}: not valid YAML: {}", path, error.mark.line + 1, error.msg);
  }
}

}  // namespace ferrule
