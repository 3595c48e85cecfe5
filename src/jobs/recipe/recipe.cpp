#include "jobs/recipe/recipe.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/files.h"
#include "jobs/tables/training.h"
#include "jobs/tokenizer_job.h"
#include "settings/yaml.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

using settings::Path;
using settings::Setting;
using settings::Table;
using settings::yaml_text;
using Entries = std::map<std::string, YAML::Node>;

constexpr std::string_view kStagePrefix = "stage:";

// Keys may be spelled as flags are.
Entries entries_of(const YAML::Node& node, std::string_view what) {
  if (!node.IsMap()) throw InputError("line {}: {} must be a mapping", node.Mark().line + 1, what);
  Entries entries;
  for (const auto& entry : node) {
    auto key = entry.first.as<std::string>();
    std::ranges::replace(key, '-', '_');
    if (!entries.emplace(key, entry.second).second)
      throw InputError("line {}: {} is given twice", entry.first.Mark().line + 1, key);
  }
  return entries;
}

std::string take(Entries& entries, const std::string& key) {
  const auto entry = entries.extract(key);
  return entry && !entry.mapped().IsNull() ? yaml_text(entry.mapped()) : "";
}

class RecipeReader {
 public:
  RecipeReader(const fs::path& file, const std::string& output) : folder_(file.parent_path()) {
    Entries top = entries_of(YAML::Load(read_file(file)), "a recipe");
    const std::string own_output = take(top, "output");
    output_ = !output.empty() ? fs::path(output) : own_output.empty() ? fs::path("output") : folder_ / own_output;
    if (const std::string budget = take(top, "time_budget"); !budget.empty())
      seconds_ = settings::parse_duration(budget);
    if (const auto entry = top.extract("defaults")) defaults_ = entries_of(entry.mapped(), "defaults");
    const auto listed = top.extract("stages");
    if (!top.empty()) throw InputError("'{}' is none of output, time_budget, defaults and stages", top.begin()->first);
    if (!listed || !listed.mapped().IsSequence() || listed.mapped().size() == 0)
      throw InputError("'stages' must be a list of stages");
    for (const YAML::Node& node : listed.mapped()) {
      try {
        add(entries_of(node, "a stage"));
      } catch (const InputError& error) {
        throw InputError("the stage at line {}: {}", node.Mark().line + 1, error.what());
      }
    }
  }

  std::vector<RecipeStage> stages;

 private:
  // What a stage leaves for those after it.
  struct Product {
    std::string model;
    std::string adapter;
  };

  RecipeStage name_stage(Entries& entries) const {
    const std::string command = take(entries, "command");
    RecipeStage stage{.name = take(entries, "name"), .stage = stage_named(command)};
    if (!stage.stage && command != "tokenizer")
      throw InputError("'command' must be tokenizer, pretrain, train, dpo, orpo, distill or grpo");
    if (stage.name.empty()) stage.name = command;
    if (stage.name.starts_with('.') || stage.name.find('/') != std::string::npos)
      throw InputError("its name must be that of a folder");
    if (products_.contains(stage.name))
      throw InputError("an earlier stage is called {} too; give it a name", stage.name);
    for (const char* key : {"output", "resume", "overwrite", "json", "config", "help"}) {
      if (entries.contains(key) || defaults_.contains(key)) throw InputError("a recipe's stage cannot set '{}'", key);
    }
    stage.output = output_ / stage.name;
    return stage;
  }

  const Product& product_of(const std::string& reference) const {
    const auto found = products_.find(reference.substr(kStagePrefix.size()));
    if (found == products_.end()) throw InputError("{} names no earlier stage", reference);
    return found->second;
  }

  // Paths start at the recipe's folder. A missing one is refused now, and not when earlier stages have run for days.
  std::string located(const std::string& key, Path kind, const std::string& value) const {
    if (value.starts_with(kStagePrefix) && (key == "teacher" || key == "tokenizer")) {
      if (!product_of(value).adapter.empty())
        throw InputError("{} must be a whole model, but {} trains an adapter", key, value);
      return product_of(value).model;
    }
    if (kind == Path::Place || (kind != Path::None && fs::exists(folder_ / value))) return (folder_ / value).string();
    const bool on_hub = kind == Path::Model ? is_hub_id(value) : kind == Path::Data && is_hub_dataset(folder_, value);
    if (kind != Path::None && !on_hub) throw InputError("its {}, {}, does not exist", key, (folder_ / value).string());
    if (const size_t colon = value.find(':');
        key == "reward" && !value.starts_with("regex:") && colon != std::string::npos) {
      std::error_code ignored;
      if (const fs::path file = folder_ / value.substr(colon + 1); fs::is_regular_file(file, ignored))
        return value.substr(0, colon + 1) + file.string();
    }
    return value;
  }

  void add_arguments(RecipeStage& stage, const Entries& entries, const Table& table) const {
    for (const auto& [key, node] : entries) {
      const std::string flag = settings::flag_of_key(key);
      const Setting* setting = table.find(flag);
      // Null or false leaves a setting out, which undoes a default.
      if (node.IsNull() || (node.IsScalar() && yaml_text(node) == "false")) continue;
      if (setting == nullptr) throw InputError("stage {}: this command has no setting {}", stage.name, flag);
      for (const std::string& value : yaml_values(*setting, node)) {
        const bool is_switch = setting->takes == settings::Takes::Nothing && value == "true";
        stage.arguments.push_back(is_switch ? flag : flag + '=' + located(key, setting->path, value));
      }
    }
  }

  // A stage goes on from the one before, unless it names its model.
  Product chain(RecipeStage& stage, Entries& entries) {
    const bool is_new = entries.contains("model_config");
    if (is_new && !entries.contains("tokenizer") && !tokenizer_.empty())
      stage.arguments.push_back("--tokenizer=" + tokenizer_);
    if (stage.stage == Stage::Pretraining && !entries.contains("shards"))
      stage.arguments.push_back("--shards=" + (output_ / ".shards").string());
    const std::string named = take(entries, "model");
    Product start = named.empty()                     ? (is_new ? Product{} : last_)
                    : named.starts_with(kStagePrefix) ? product_of(named)
                                                      : Product{located("model", Path::Model, named)};
    if (const std::string adapter = take(entries, "lora"); !adapter.empty())
      start.adapter = located("lora", Path::Model, adapter);
    const bool full = stage.stage == Stage::Pretraining ||
                      (entries.contains("fine_tune_type") && yaml_text(entries["fine_tune_type"]) == "full");
    if (full && !start.adapter.empty())
      throw InputError("it trains all weights, but would start from the adapter {}", start.adapter);
    if (!start.model.empty()) stage.arguments.push_back("--model=" + start.model);
    if (!start.adapter.empty()) stage.arguments.push_back("--lora=" + start.adapter);
    return last_ = full ? Product{stage.output.string()} : Product{start.model, stage.output.string()};
  }

  void share_time(RecipeStage& stage, const std::string& share) {
    if (share.empty()) return;
    if (seconds_ == 0) throw InputError("time_share needs the recipe's time_budget");
    const double own = settings::parse_number(share, {.highest = 1, .above_lowest = true});
    shared_out_ += own;
    if (shared_out_ > 1 + 1e-9) throw InputError("the stages' time_share come to more than 1");
    stage.arguments.push_back(format_text("--time-budget={}", own * seconds_));
  }

  void add(Entries entries) {
    RecipeStage stage = name_stage(entries);
    if (stage.stage) {
      // A default model is where the chain starts. Pretraining has no adapter to set, and no messages.
      for (const auto& [key, value] : defaults_) {
        const bool of_adapter =
            key == "fine_tune_type" || key.starts_with("lora") || key == "target_modules" || key.starts_with("allow_");
        const bool starts_chain = key == "model" || key == "lora" || key == "model_config";
        if (!(of_adapter && stage.stage == Stage::Pretraining) && !(starts_chain && !last_.model.empty()))
          entries.emplace(key, value);
      }
      products_[stage.name] = chain(stage, entries);
      share_time(stage, take(entries, "time_share"));
      add_arguments(stage, entries, TrainingTable(*stage.stage).table);
    } else {
      products_[stage.name] = {tokenizer_ = stage.output.string()};
      stage.arguments.emplace_back("train");
      TokenizerOptions options;
      Table table;
      add_tokenizer_settings(table, options);
      add_arguments(stage, entries, table);
    }
    stage.arguments.push_back("--output=" + stage.output.string());
    stages.push_back(std::move(stage));
  }

  fs::path folder_;
  fs::path output_;
  Entries defaults_;
  double seconds_ = 0;
  double shared_out_ = 0;
  std::map<std::string, Product> products_;
  Product last_;
  std::string tokenizer_;
};

}  // namespace

std::vector<RecipeStage> read_recipe(const fs::path& file, const std::string& output) {
  try {
    return RecipeReader(file, output).stages;
  } catch (const YAML::Exception& error) {
    throw InputError("{}, line {}: not valid YAML: {}", file.string(), error.mark.line + 1, error.msg);
  } catch (const InputError& error) {
    throw InputError("{}: {}", file.string(), error.what());
  }
}

}  // namespace ferrule
