#include "pool/settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace ferrule::pool {
namespace {

constexpr int kFormatVersion = 1;
constexpr size_t kMaxSettingsBytes = size_t{64} << 10;
constexpr size_t kMaxNameBytes = 200;

using Keys = std::initializer_list<std::string_view>;
const Keys kRequestKeys = {"temperature",
                           "top_p",
                           "top_k",
                           "min_p",
                           "repetition_penalty",
                           "presence_penalty",
                           "frequency_penalty",
                           "max_tokens",
                           "chat_template_kwargs",
                           "enable_thinking",
                           "thinking_budget_tokens",
                           "max_tool_result_tokens"};
const Keys kNamingKeys = {"is_default", "model_alias", "profiles"};
const Keys kBaseKeys = {"max_context_window", "ttl_seconds", "is_pinned"};

bool among(const Keys& keys, std::string_view key) { return std::ranges::count(keys, key) > 0; }

void read_number(const Config& settings, const char* key, double lowest, double highest, double& target) {
  if (!settings.has(key)) return;
  target = settings.number(key);
  if (target < lowest || target > highest) settings.refuse(key, format_text("but must be {} to {}", lowest, highest));
}

void check_defaults(const Config& settings, bool is_profile) {
  for (const auto& [key, value] : settings.json().items()) {
    if (among(kRequestKeys, key) || (!is_profile && (among(kNamingKeys, key) || among(kBaseKeys, key)))) continue;
    throw InputError("{}: there is no setting '{}'{}", settings.origin(), key.substr(0, kMaxNameBytes),
                     is_profile ? " in a profile" : "");
  }
  ServedModel unused;
  apply_settings(settings, unused);
}

void check(const Config& settings) {
  if (json_text(settings.json()).size() > kMaxSettingsBytes) {
    throw InputError("{}: a model's settings may have at most {}", settings.origin(), format_bytes(kMaxSettingsBytes));
  }
  check_defaults(settings, false);
  if (settings.size("max_context_window", 2) < 2) settings.refuse("max_context_window", "but must be at least 2");
  settings.positive("ttl_seconds", 1);
  settings.flag("is_pinned", false);
  settings.flag("is_default", false);
  if (settings.has("model_alias")) check_name(settings.text("model_alias"));
  const Config profiles = settings.section("profiles");
  for (const auto& [name, value] : profiles.json().items()) {
    check_name(name);
    if (name.find(':') != std::string::npos) profiles.refuse(name, "but a profile's name has no colon");
    check_defaults(profiles.section(name), true);
  }
}

}  // namespace

void check_name(const std::string& name) {
  if (name.empty() || name.size() > kMaxNameBytes ||
      std::ranges::any_of(name, [](unsigned char c) { return c < ' '; })) {
    throw InputError("a name must have 1 to {} bytes, and no control characters", kMaxNameBytes);
  }
}

bool is_base_setting(const std::string& key) { return among(kBaseKeys, key); }

Config changed_settings(const Config& settings, const Json& changes) {
  if (!changes.is_object()) throw InputError("the settings must be a JSON object");
  if (changes.size() > kRequestKeys.size() + kNamingKeys.size() + kBaseKeys.size()) {
    throw InputError("there are not {} settings", changes.size());
  }
  Json merged = settings.json();
  for (const auto& [key, value] : changes.items()) {
    if (value.is_null()) {
      merged.erase(key);
    } else {
      merged[key] = value;
    }
  }
  Config result(merged, "settings");
  check(result);
  return result;
}

void apply_settings(const Config& settings, ServedModel& model) {
  Sampling& sampling = model.sampling;
  read_number(settings, "temperature", 0, 100, sampling.temperature);
  read_number(settings, "top_p", 0, 1, sampling.top_p);
  read_number(settings, "min_p", 0, 1, sampling.min_p);
  read_number(settings, "presence_penalty", -2, 2, sampling.presence_penalty);
  read_number(settings, "frequency_penalty", -2, 2, sampling.frequency_penalty);
  sampling.top_k = settings.count("top_k", sampling.top_k);
  read_number(settings, "repetition_penalty", 0.01, 100, sampling.repetition_penalty);
  model.max_tokens = settings.size("max_tokens", model.max_tokens);
  if (settings.has("thinking_budget_tokens")) model.thinking_budget_tokens = settings.count("thinking_budget_tokens");
  if (settings.has("max_tool_result_tokens")) model.max_tool_result_tokens = settings.size("max_tool_result_tokens");

  if (!settings.has("chat_template_kwargs") && !settings.has("enable_thinking")) return;
  Json arguments = parse_json(model.template_arguments, "chat_template_kwargs");
  arguments.update(settings.section("chat_template_kwargs").json());
  if (settings.has("enable_thinking")) arguments["enable_thinking"] = settings.flag("enable_thinking", true);
  model.template_arguments = json_text(arguments);
}

SettingsByModel read_settings(const std::filesystem::path& file) {
  if (std::error_code ignored; !std::filesystem::exists(file, ignored)) return {};
  const Config stored = Config::read(file);
  if (stored.size("version") != kFormatVersion) {
    stored.refuse("version", format_text("but this program reads version {}; upgrade it", kFormatVersion));
  }
  SettingsByModel settings;
  const Config models = stored.section("models");
  for (const auto& [id, value] : models.json().items()) check(settings.emplace(id, models.section(id)).first->second);
  return settings;
}

void write_settings(const std::filesystem::path& file, const SettingsByModel& settings) {
  Json models = Json::object();
  for (const auto& [id, config] : settings) {
    if (!config.json().empty()) models[id] = config.json();
  }
  std::filesystem::create_directories(file.parent_path());
  write_json_file(file, {{"version", kFormatVersion}, {"models", models}});
}

}  // namespace ferrule::pool
