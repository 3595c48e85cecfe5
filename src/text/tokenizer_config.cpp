#include "text/tokenizer_config.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/files.h"
#include "text/jinja/budget.h"
#include "text/unicode.h"

namespace ferrule::text {
namespace {

constexpr size_t kMaxNamedTokens = 1024;  // each becomes a variable of every render

AddedToken read_token(const Json& token, const std::string& name) {
  if (token.is_string()) return {.content = token.get<std::string>(), .special = true};
  return AddedToken::read({token, name});
}

void read_special_tokens(const Json& file, TokenizerConfig& config) {
  for (const auto& [name, value] : file.items()) {
    if (name == "additional_special_tokens" || name == "extra_special_tokens") {
      if (value.is_object()) read_special_tokens(value, config);
      if (!value.is_array()) continue;
      for (const Json& token : value) config.special_tokens.push_back(read_token(token, name));
    } else if (name.ends_with("_token") && (value.is_string() || value.is_object())) {
      config.special_tokens.push_back(read_token(value, name));
      config.named_tokens[name] = config.special_tokens.back().content;
      if (config.named_tokens.size() > kMaxNamedTokens) throw InputError("it names over {} tokens", kMaxNamedTokens);
    }
  }
}

void read_added_tokens(const Component& file, TokenizerConfig& config) {
  if (!file.has("added_tokens_decoder")) return;
  const Component tokens = file.child("added_tokens_decoder");
  for (const auto& [key, value] : tokens.json().items()) {
    int64_t id = 0;
    const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
    if (error != std::errc() || *end != '\0') throw InputError("'{}' in added_tokens_decoder is not an id", key);
    config.added_tokens.push_back(AddedToken::read({value, "added token " + key}));
    config.added_tokens.back().id = id;
  }
}

void read_chat_templates(const Component& file, TokenizerConfig& config) {
  if (!file.has("chat_template")) return;
  const Json& templates = file.json()["chat_template"];
  if (!templates.is_array()) {
    config.chat_templates["default"] = file.text("chat_template");
    return;
  }
  for (const Json& entry : templates) {
    const Component named(entry, "chat template");
    config.chat_templates[named.text("name")] = named.text("template");
  }
}

template <class Reader>
void read_if_present(const std::filesystem::path& path, const Reader& reader) {
  if (is_absent(path)) return;
  const Json file = read_json_file(path);
  try {
    reader(Component(file, "file"));
  } catch (const InputError& error) {
    throw InputError("{}: {}", path.string(), error.what());
  }
}

}  // namespace

bool is_absent(const std::filesystem::path& path) {
  std::error_code ignored;
  return std::filesystem::status(path, ignored).type() == std::filesystem::file_type::not_found;
}

std::map<std::string, TemplateSource> read_template_files(const std::filesystem::path& folder) {
  std::map<std::string, TemplateSource> sources;
  for (const auto& [name, file] :
       {std::pair("default", "chat_template.jinja"), {"tool_use", "additional_chat_templates/tool_use.jinja"}}) {
    const std::filesystem::path path = folder / file;
    if (is_absent(path)) continue;
    const std::string contents = read_regular_file(path, jinja::kMaxSourceBytes);
    sources[name] = {path.string(), std::string(without_byte_order_mark(contents))};
  }
  return sources;
}

TokenizerConfig TokenizerConfig::read(const std::filesystem::path& folder) {
  TokenizerConfig config;
  bool lists_added_tokens = false;
  read_if_present(folder / "tokenizer_config.json", [&](const Component& file) {
    if (file.flag("split_special_tokens", false)) throw InputError("split_special_tokens is not supported");
    lists_added_tokens = file.has("added_tokens_decoder");
    read_added_tokens(file, config);
    read_special_tokens(file.json(), config);
    read_chat_templates(file, config);
  });
  // As in transformers, the older file counts only where the newer one does not list the added tokens.
  if (!lists_added_tokens) {
    read_if_present(folder / "special_tokens_map.json",
                    [&](const Component& file) { read_special_tokens(file.json(), config); });
  }
  return config;
}

}  // namespace ferrule::text
