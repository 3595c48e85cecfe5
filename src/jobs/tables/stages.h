#pragma once

#include "jobs/train_options.h"
#include "settings/table.h"

// What tells the stages of training apart: their defaults, their own settings, and their rules.
namespace ferrule {

TrainOptions stage_defaults(Stage stage);
void add_stage_settings(settings::Table& table, TrainOptions& options);
// Checks and completes the options once they are parsed.
void complete_stage(const settings::Table& table, TrainOptions& options);

}  // namespace ferrule
