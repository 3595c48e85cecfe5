#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "text/added_tokens.h"

namespace ferrule::text {

// What tokenizer_config.json and special_tokens_map.json add to tokenizer.json. Either may be missing.
struct TokenizerConfig {
  std::vector<AddedToken> added_tokens;               // with their ids
  std::vector<AddedToken> special_tokens;             // without ids; most are added tokens already
  std::map<std::string, std::string> named_tokens;    // "eos_token" and the like
  std::map<std::string, std::string> chat_templates;  // by name; a single one is "default"

  static TokenizerConfig read(const std::filesystem::path& folder);
};

struct TemplateSource {
  std::string origin;
  std::string text;
};

// The chat templates that are files of their own, by name. Where there are any, they replace all of the config's.
std::map<std::string, TemplateSource> read_template_files(const std::filesystem::path& folder);

// False where the system cannot tell, as for a link that loops, so that opening the file reports what is wrong.
bool is_absent(const std::filesystem::path& path);

}  // namespace ferrule::text
