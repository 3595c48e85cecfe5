#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "train/stage.h"

namespace ferrule {

struct RecipeStage {
  std::string name;
  std::optional<Stage> stage;  // none for a tokenizer
  std::filesystem::path output;
  std::vector<std::string> arguments;  // of its command, with all that it takes from earlier stages
};

// `output` replaces the recipe's own, unless it is empty. Throws InputError that names the line at fault.
std::vector<RecipeStage> read_recipe(const std::filesystem::path& file, const std::string& output);

}  // namespace ferrule
