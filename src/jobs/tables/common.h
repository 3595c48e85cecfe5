#pragma once

#include <optional>

#include "data/data_location.h"
#include "plan/runtime.h"
#include "settings/table.h"

// The settings that several jobs share.
namespace ferrule {

constexpr settings::Range kThreadsRange = {0, 1024};
constexpr settings::Range kContextRange = {2};
constexpr settings::Range kAnswerTokensRange = {1};

// All of ModelOptions. A table that has its own --lora keeps it.
void add_model_settings(settings::Table& table, ModelOptions& options);
// Only those that decide how text becomes tokens.
void add_text_settings(settings::Table& table, ModelOptions& options);
void add_data_settings(settings::Table& table, DataLocation& dataset, DataOptions& options);
// Only those that find and decode the files.
void add_source_settings(settings::Table& table, DataLocation& dataset, DataOptions& options);

settings::Setting& add_dtype_setting(settings::Table& table, std::optional<DType>& dtype);
settings::Setting& add_seed_setting(settings::Table& table, uint64_t& seed);
settings::Setting& add_threads_setting(settings::Table& table, int64_t& threads);
void add_cache_setting(settings::Table& table, bool& quantize);

// Throws InputError unless --dataset was given.
void require_dataset(const DataLocation& dataset);

}  // namespace ferrule
