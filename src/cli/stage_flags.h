#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "cli/flags.h"
#include "engine/train_options.h"

// What tells the stages of training apart on the command line.
namespace ferrule::cli {

// The stage that this command runs, if any.
std::optional<Stage> stage_named(std::string_view command);
TrainOptions stage_defaults(Stage stage);

// Returns what checks and completes the options once they are parsed.
std::function<void()> add_stage_flags(Flags& flags, TrainOptions& options);

}  // namespace ferrule::cli
