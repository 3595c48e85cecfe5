#pragma once

#include <optional>
#include <string>

#include "cli/commands.h"
#include "engine/data_location.h"
#include "engine/runtime.h"

namespace ferrule::cli {

void add_model_flags(Invocation& call, ModelOptions& options);
void add_dtype_flag(Flags& flags, std::optional<DType>& dtype);
void add_seed_flag(Flags& flags, uint64_t& seed);
void add_cache_flag(Flags& flags, bool& quantize);
void add_data_flags(Flags& flags, DataLocation& dataset, DataOptions& options);

// Checked after parsing, since a config file may supply the value.
void require(const std::string& value, const char* flag);

DownloadProgress download_bar();

}  // namespace ferrule::cli
