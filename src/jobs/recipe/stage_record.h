#pragma once

#include <filesystem>
#include <vector>

#include "jobs/recipe/recipe.h"
#include "jobs/run_output.h"

namespace ferrule {

// A stage's stage.json: its flags, its figures, and digests of the files that it read and wrote. It is written last, so
// a stage that has one was finished, and still is if all of that is unchanged.
class StageRecord {
 public:
  // `table` has the stage's settings. Its inputs are digested now, before the stage reads them.
  StageRecord(const RecipeStage& stage, const settings::Table& table);

  // The figures of the stage if it is finished, and else null.
  Json finished_result() const;
  void write(const Json& result) const;

 private:
  Json result_files() const;

  std::filesystem::path folder_;
  std::vector<std::string> arguments_;
  std::vector<std::string> shaping_;  // those of them that say what the stage makes
  Config stored_;
  Config inputs_;
};

}  // namespace ferrule
