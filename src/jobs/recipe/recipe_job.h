#pragma once

#include <functional>
#include <string>
#include <vector>

#include "jobs/train_job.h"
#include "settings/table.h"

namespace ferrule {

struct RecipeOptions {
  std::string file;
  std::string output;               // in place of the recipe's own
  std::vector<std::string> common;  // flags for every stage of training
  bool overwrite = false;
  DownloadProgress on_download;
  std::function<void(const TrainJob&, const TrainProgress&)> on_progress;
};

void add_recipe_settings(settings::Table& table, RecipeOptions& options);

// Checks all stages, and then runs those that are not finished. Returns the result as --json prints it.
Json run_recipe(const RecipeOptions& options);

}  // namespace ferrule
