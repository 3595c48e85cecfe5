#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "nn/config.h"
#include "workers/model_pool.h"

// The settings of each model, under oMLX's names.
namespace ferrule::workers {

using SettingsByModel = std::map<std::string, Config>;

// Merges the changes, where null removes a setting. Throws InputError that names a setting that is unknown or wrong.
Config changed_settings(const Config& settings, const Json& changes);
// Whether it concerns a model's weights or worker, which its adapters share.
bool is_base_setting(const std::string& key);
// Sets the defaults of requests, from a model's settings or one of its profiles.
void apply_settings(const Config& settings, ServedModel& model);

// A file that is not there has none.
SettingsByModel read_settings(const std::filesystem::path& file);
void write_settings(const std::filesystem::path& file, const SettingsByModel& settings);

// Throws InputError unless it can be the name of an alias, adapter or profile.
void check_name(const std::string& name);

}  // namespace ferrule::workers
