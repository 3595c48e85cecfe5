#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/console.h"
#include "jobs/recipe/recipe_job.h"

namespace ferrule::cli {

void run(Invocation& call) {
  RecipeOptions options{.on_download = show_download, .on_progress = show_step};
  settings::Table table;
  add_recipe_settings(table, options);
  if (!call.parse(table)) return;
  const Json result = run_recipe(options);
  print(call.json ? json_text(result) + '\n'
                  : format_text("All {} stages are finished. The last is in {}\n", result["stages"].size(),
                                result["output"].get<std::string>()));
}

}  // namespace ferrule::cli
