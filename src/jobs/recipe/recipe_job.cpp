#include "jobs/recipe/recipe_job.h"

#include <nlohmann/json.hpp>

#include "core/log.h"
#include "jobs/recipe/stage_record.h"
#include "jobs/tables/training.h"
#include "jobs/tokenizer_job.h"
#include "settings/command_line.h"

namespace ferrule {
namespace {

// A stage whose flags are parsed and checked.
class StageJob {
 public:
  StageJob(const RecipeStage& stage, const RecipeOptions& recipe) : recipe_(recipe) {
    if (!stage.stage) {
      add_tokenizer_settings(tokenizer_table_, tokenizer_);
      parse_flags(tokenizer_table_, std::span(stage.arguments).subspan(1), "tokenizer train");
      check_tokenizer_options(tokenizer_);
      return;
    }
    parse_flags(training_.emplace(*stage.stage).table, stage.arguments, name_of(*stage.stage));
    training_->complete();
    require_one_process(training_->ranks);
  }

  const settings::Table& table() const { return training_ ? training_->table : tokenizer_table_; }

  // A stage goes on from what it has if it can, also with --overwrite.
  Json run() const {
    try {
      return run(false);
    } catch (const OutputInUse& error) {
      if (!recipe_.overwrite) throw;
      const std::string_view reason = error.what();
      notice("Replacing the stage: {}", reason.substr(0, std::min(reason.find("; "), reason.find(". "))));
    }
    return run(true);
  }

 private:
  Json run(bool overwrite) const {
    if (!training_) {
      TokenizerOptions options = tokenizer_;
      options.corpus.on_download = recipe_.on_download;
      options.overwrite = overwrite;
      options.accepts_same = true;
      return train_tokenizer(std::move(options));
    }
    TrainOptions options = training_->options;
    options.model.on_download = options.dataset.on_download = recipe_.on_download;
    options.overwrite = overwrite;
    options.resume = !overwrite;
    TrainJob job(std::move(options));
    const auto show = [&](const TrainProgress& progress) {
      if (recipe_.on_progress) recipe_.on_progress(job, progress);
    };
    return job.run(show).json();
  }

  const RecipeOptions& recipe_;
  std::optional<TrainingTable> training_;
  TokenizerOptions tokenizer_;
  settings::Table tokenizer_table_;
};

void within(const RecipeStage& stage, const std::function<void()>& work) {
  try {
    work();
  } catch (const InputError& error) {
    throw InputError("stage {}: {}", stage.name, error.what());
  } catch (const Interrupted&) {
    throw Interrupted("stopped in stage {}; run the same command to go on", stage.name);
  }
}

// A stage checks its own inputs. But what an earlier one reads must not be where a later one writes, either.
void protect_from_later_stages(const StageJob& job, std::span<const RecipeStage> later) {
  for (const RecipeStage& stage : later) protect_inputs({.output = stage.output.string()}, inputs_of(job.table()));
}

}  // namespace

void add_recipe_settings(settings::Table& table, RecipeOptions& options) {
  table.text("recipe", "FILE", options.file, "Stages in YAML");
  table.text("-o,--output", "DIR", options.output, "Where each stage gets a folder").by_default("the recipe's output");
  table.toggle("--overwrite", options.overwrite, "Replace a stage whose flags, data or model have changed");
  for (const std::string name : {"--device", "--dtype", "--max-memory", "--threads"}) {
    table.option(name, "VALUE", "For every stage of training",
                 [&options, name](const std::string& value) { options.common.push_back(name + '=' + value); });
  }
}

Json run_recipe(const RecipeOptions& options) {
  settings::require(options.file, "a recipe");
  std::vector<RecipeStage> stages = read_recipe(options.file, options.output);
  for (size_t index = 0; index < stages.size(); ++index) {
    RecipeStage& stage = stages[index];
    if (stage.stage) stage.arguments.insert(stage.arguments.end(), options.common.begin(), options.common.end());
    within(stage, [&] { protect_from_later_stages(StageJob(stage, options), std::span(stages).subspan(index + 1)); });
  }
  Json results = Json::object();
  for (const RecipeStage& stage : stages) {
    within(stage, [&] {
      const StageJob job(stage, options);
      const StageRecord record(stage, job.table());
      Json& result = results[stage.name] = record.finished_result();
      notice("Stage {} of {}: {}{}", results.size(), stages.size(), stage.name,
             result.is_null() ? "" : ", which is finished");
      if (result.is_null()) record.write(result = job.run());
    });
  }
  return {{"stages", results}, {"output", stages.back().output.string()}};
}

}  // namespace ferrule
