#include "convert/text_files.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/files.h"
#include "text/tokenizer_config.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;
using Templates = std::map<std::string, std::string>;

constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kTokenizerConfig = "tokenizer_config.json";
constexpr const char* kSpecialTokens = "special_tokens_map.json";
constexpr const char* kGenerationConfig = "generation_config.json";

Json read_object(const fs::path& path) { return text::is_absent(path) ? Json::object() : Config::read(path).json(); }

Templates templates_in(const fs::path& folder) {
  Templates templates;
  for (const auto& [name, source] : text::read_template_files(folder)) templates[name] = source.text;
  if (!templates.empty() || !read_object(folder / kTokenizerConfig).contains("chat_template")) return templates;
  return text::TokenizerConfig::read(folder).chat_templates;
}

bool is_template_file(const std::string& name) { return name.find("chat_template") != std::string::npos; }

bool is_vocabulary_file(const std::string& name) {
  return name == kTokenizer || name == "tokenizer.model" || name == "vocab.json" || name == "merges.txt";
}

void replace(std::vector<PlannedFile>& files, const std::string& name, const Json& contents) {
  std::erase_if(files, [&](const PlannedFile& file) { return file.name == name; });
  files.push_back(PlannedFile::whole(name, json_text(contents, 2) + '\n'));
}

// Returns whether any was missing.
bool add_stop_ids(const std::vector<int32_t>& ids, Json& config) {
  std::vector<int32_t> listed = Config(config, "the model's config").ids("eos_token_id");
  const size_t before = listed.size();
  for (const int32_t id : ids) {
    if (std::ranges::count(listed, id) == 0) listed.push_back(id);
  }
  if (listed.size() == before) return false;
  config["eos_token_id"] = listed.size() == 1 ? Json(listed.front()) : Json(listed);
  return true;
}

void add_generation_config(const TextOptions& options, const std::optional<ModelText>& text, Json& config,
                           std::vector<PlannedFile>& files) {
  const Config in_force = read_generation_config(options);
  Json settings = in_force.json();
  // Transformers takes the special tokens from this file alone, once there is one.
  for (const char* key : {"bos_token_id", "eos_token_id", "pad_token_id"}) {
    if (settings.value(key, Json()).is_null() && !config.value(key, Json()).is_null()) settings[key] = config[key];
  }
  const bool added = text && add_stop_ids(text->stop_ids, settings);
  if (added) add_stop_ids(text->stop_ids, config);
  const fs::path file = folder_with(kGenerationConfig, options) / kGenerationConfig;
  if (added || in_force.json() != read_object(file)) {
    replace(files, kGenerationConfig, settings);
  } else if (!text::is_absent(file)) {
    files.push_back(PlannedFile::whole(kGenerationConfig, read_file(file)));
  }
}

}  // namespace

std::optional<ModelText> load_text_to_copy(const TextOptions& options) {
  TextOptions shared = options;
  try {
    shared.tokenizer = std::make_shared<const Tokenizer>(
        Tokenizer::load(folder_with(kTokenizer, options), folder_with(kTokenizerConfig, options)));
  } catch (const InputError&) {
    if (!options.chat_template.empty()) throw;
    return std::nullopt;
  }
  return ModelText::load(shared);
}

Templates template_sources(const TextOptions& options, const std::optional<ModelText>& text) {
  if (!options.chat_template.empty()) return text.value().template_sources;
  Templates own = options.adapter.empty() ? Templates() : templates_in(options.adapter);
  return own.empty() ? templates_in(options.model) : own;
}

std::vector<PlannedFile> text_files(const TextOptions& options, const std::optional<ModelText>& text, TextOutput output,
                                    Json& config) {
  const fs::path config_folder = folder_with(kTokenizerConfig, options);
  const Templates templates = template_sources(options, text);
  const bool keeps_templates = templates == templates_in(config_folder);
  std::vector<PlannedFile> files = companion_files(folder_with(kTokenizer, options), is_vocabulary_file);
  const auto is_config = [&](const std::string& name) {
    return is_template_file(name) ? keeps_templates : !is_vocabulary_file(name) && name != kGenerationConfig;
  };
  std::ranges::move(companion_files(config_folder, is_config), std::back_inserter(files));

  const Json found = read_object(config_folder / kTokenizerConfig);
  Json tokenizer_config = found;
  if (!keeps_templates) {
    tokenizer_config.erase("chat_template");
    for (const auto& [name, source] : templates) {
      if (name != "default" && name != "tool_use") continue;
      files.push_back(PlannedFile::whole(
          name == "default" ? "chat_template.jinja" : "additional_chat_templates/tool_use.jinja", source));
    }
  }
  // Else AutoTokenizer goes by config.json.
  if (text && output == TextOutput::Adapter && found.value("tokenizer_class", Json()).is_null())
    tokenizer_config["tokenizer_class"] = "PreTrainedTokenizerFast";
  if (tokenizer_config != found) replace(files, kTokenizerConfig, tokenizer_config);
  add_generation_config(options, text, config, files);
  return files;
}

Config read_generation_config(const TextOptions& options) {
  Json settings = read_object(options.model / kGenerationConfig);
  if (!options.adapter.empty()) settings.update(read_object(options.adapter / kGenerationConfig));
  return {settings, (folder_with(kGenerationConfig, options) / kGenerationConfig).string()};
}

bool uses_models_tokenizer(const TextOptions& options) {
  const auto settings_in = [](const fs::path& folder) {
    nlohmann::json settings = read_object(folder / kTokenizerConfig);  // in which the order of keys does not count
    for (const char* key : {"chat_template", "tokenizer_class"}) settings.erase(key);
    return std::pair(settings, nlohmann::json(read_object(folder / kSpecialTokens)));
  };
  const fs::path folder = folder_with(kTokenizer, options);
  if (settings_in(folder_with(kTokenizerConfig, options)) != settings_in(options.model)) return false;
  return folder == options.model ||
         (!text::is_absent(options.model / kTokenizer) &&
          read_regular_file(folder / kTokenizer, SIZE_MAX) == read_regular_file(options.model / kTokenizer, SIZE_MAX));
}

}  // namespace ferrule
