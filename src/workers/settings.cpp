#include "workers/settings.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>

#include "jobs/tables/common.h"
#include "settings/sampling.h"

namespace ferrule::workers {
namespace {

constexpr int kFormatVersion = 1;
constexpr size_t kMaxSettingsBytes = size_t{64} << 10;
constexpr size_t kMaxNameBytes = 200;

// What a setting concerns: the defaults of requests, which a profile may set too; how the model is named; or its
// weights and worker, which its adapters share.
enum class Scope : uint8_t { Requests, Naming, Base };

struct ModelSetting {
  // Checks the value, and sets the default of requests that it stands for, if any.
  using Apply = std::function<void(const Config& given, const char* key, ServedModel& model)>;

  const char* key;
  Scope scope;
  Apply apply;
};

void check_settings(const Config& given, bool is_profile);

void apply_sampling(const Config& given, const char* key, ServedModel& model) {
  settings::for_each_sampling_setting(model.sampling, [&]<class Field>(const auto& setting, Field& field) {
    if (std::string_view(setting.key) != key) return;
    const settings::Range range = setting.served;
    const double value = settings::kIsWhole<Field> ? static_cast<double>(given.count(key)) : given.number(key);
    if (value < range.lowest || value > range.highest)
      given.refuse(key, format_text("but must be {} to {}", range.lowest, range.highest));
    field = static_cast<Field>(value);
  });
}

void add_template_arguments(const Json& more, ServedModel& model) {
  Json arguments = parse_json(model.template_arguments, "chat_template_kwargs");
  arguments.update(more);
  model.template_arguments = json_text(arguments);
}

void check_context(const Config& given, const char* key, ServedModel& /*model*/) {
  if (static_cast<double>(given.size(key)) < kContextRange.lowest)
    given.refuse(key, format_text("but must be at least {}", kContextRange.lowest));
}

void check_profiles(const Config& given, const char* key, ServedModel& /*model*/) {
  const Config profiles = given.section(key);
  for (const auto& [name, value] : profiles.json().items()) {
    check_name(name);
    if (name.find(':') != std::string::npos) profiles.refuse(name, "but a profile's name has no colon");
    check_settings(profiles.section(name), true);
  }
}

std::vector<ModelSetting> declare_settings() {
  using enum Scope;
  using Key = const char*;
  const auto check_flag = [](const Config& given, Key key, ServedModel&) { given.flag(key, false); };
  std::vector<ModelSetting> rows = {
      {"max_tokens", Requests,
       [](const Config& given, Key key, ServedModel& model) { model.max_tokens = given.size(key); }},
      {"thinking_budget_tokens", Requests,
       [](const Config& given, Key key, ServedModel& model) { model.thinking_budget_tokens = given.count(key); }},
      {"max_tool_result_tokens", Requests,
       [](const Config& given, Key key, ServedModel& model) { model.max_tool_result_tokens = given.size(key); }},
      {"chat_template_kwargs", Requests,
       [](const Config& given, Key key, ServedModel& model) {
         add_template_arguments(given.section(key).json(), model);
       }},
      {"enable_thinking", Requests,
       [](const Config& given, Key key, ServedModel& model) {
         add_template_arguments({{key, given.flag(key, true)}}, model);
       }},
      {"is_default", Naming, check_flag},
      {"model_alias", Naming, [](const Config& given, Key key, ServedModel&) { check_name(given.text(key)); }},
      {"profiles", Naming, check_profiles},
      {"max_context_window", Base, check_context},
      {"ttl_seconds", Base, [](const Config& given, Key key, ServedModel&) { given.positive(key); }},
      {"is_pinned", Base, check_flag}};
  const Sampling any;
  settings::for_each_sampling_setting(
      any, [&](const auto& setting, auto) { rows.push_back({setting.key, Requests, apply_sampling}); });
  return rows;
}

const std::vector<ModelSetting>& model_settings() {
  static const std::vector<ModelSetting> rows = declare_settings();
  return rows;
}

const ModelSetting* setting_named(const std::string& key) {
  const auto found = std::ranges::find_if(model_settings(), [&](const ModelSetting& row) { return key == row.key; });
  return found == model_settings().end() ? nullptr : &*found;
}

void check_settings(const Config& given, bool is_profile) {
  ServedModel unused;
  for (const auto& [key, value] : given.json().items()) {
    const ModelSetting* row = setting_named(key);
    if (row == nullptr || (is_profile && row->scope != Scope::Requests)) {
      throw InputError("{}: there is no setting '{}'{}", given.origin(), key.substr(0, kMaxNameBytes),
                       is_profile ? " in a profile" : "");
    }
    if (given.has(key)) row->apply(given, row->key, unused);
  }
}

void check(const Config& given) {
  if (json_text(given.json()).size() > kMaxSettingsBytes) {
    throw InputError("{}: a model's settings may have at most {}", given.origin(), format_bytes(kMaxSettingsBytes));
  }
  check_settings(given, false);
}

}  // namespace

void check_name(const std::string& name) {
  if (name.empty() || name.size() > kMaxNameBytes ||
      std::ranges::any_of(name, [](unsigned char c) { return c < ' '; })) {
    throw InputError("a name must have 1 to {} bytes, and no control characters", kMaxNameBytes);
  }
}

bool is_base_setting(const std::string& key) {
  const ModelSetting* row = setting_named(key);
  return row != nullptr && row->scope == Scope::Base;
}

Config changed_settings(const Config& settings, const Json& changes) {
  if (!changes.is_object()) throw InputError("the settings must be a JSON object");
  if (changes.size() > model_settings().size()) {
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
  for (const ModelSetting& row : model_settings()) {
    if (row.scope == Scope::Requests && settings.has(row.key)) row.apply(settings, row.key, model);
  }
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

}  // namespace ferrule::workers
