#pragma once

#include <optional>
#include <string_view>

#include "jobs/tables/ranks.h"
#include "jobs/train_options.h"

namespace ferrule {

// The stage that this command runs, if any.
std::optional<Stage> stage_named(std::string_view command);

// A stage's options with its table of settings. The commands, the library, recipes and the check on resuming all use
// it.
struct TrainingTable {
  explicit TrainingTable(Stage stage);
  // For options that are complete already.
  explicit TrainingTable(TrainOptions given);

  // Once the flags are parsed: applies --config, checks the settings against each other, and derives what follows from
  // them. Throws InputError.
  void complete();
  RankUse rank_use() const;

  TrainOptions options;
  RankOptions ranks;
  settings::Table table;
};

}  // namespace ferrule
