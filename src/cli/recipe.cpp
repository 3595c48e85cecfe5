#include "cli/recipe.h"

#include <algorithm>
#include <map>

#include "cli/flags.h"
#include "cli/stage_flags.h"
#include "cli/yaml.h"
#include "core/error.h"
#include "core/files.h"
#include "engine/data_location.h"

namespace ferrule::cli {
namespace {

namespace fs = std::filesystem;

using Settings = std::map<std::string, YAML::Node>;

constexpr std::string_view kStagePrefix = "stage:";

// Keys may be spelled as flags are.
Settings settings_in(const YAML::Node& node, std::string_view what) {
  if (!node.IsMap()) throw InputError("line {}: {} must be a mapping", node.Mark().line + 1, what);
  Settings settings;
  for (const auto& entry : node) {
    auto key = entry.first.as<std::string>();
    std::ranges::replace(key, '-', '_');
    if (!settings.emplace(key, entry.second).second)
      throw InputError("line {}: {} is given twice", entry.first.Mark().line + 1, key);
  }
  return settings;
}

std::string take(Settings& settings, const std::string& key) {
  const auto entry = settings.extract(key);
  return entry && !entry.mapped().IsNull() ? yaml_text(entry.mapped()) : "";
}

class RecipeReader {
 public:
  RecipeReader(const fs::path& file, const std::string& output, std::vector<std::string> common)
      : folder_(file.parent_path()), common_(std::move(common)) {
    Settings top = settings_in(YAML::Load(read_file(file)), "a recipe");
    const std::string own_output = take(top, "output");
    output_ = !output.empty() ? fs::path(output) : own_output.empty() ? fs::path("output") : folder_ / own_output;
    if (const std::string budget = take(top, "time_budget"); !budget.empty()) seconds_ = Flags::parse_duration(budget);
    if (const auto entry = top.extract("defaults")) defaults_ = settings_in(entry.mapped(), "defaults");
    const auto listed = top.extract("stages");
    if (!top.empty()) throw InputError("'{}' is none of output, time_budget, defaults and stages", top.begin()->first);
    if (!listed || !listed.mapped().IsSequence() || listed.mapped().size() == 0)
      throw InputError("'stages' must be a list of stages");
    for (const YAML::Node& node : listed.mapped()) {
      try {
        add(settings_in(node, "a stage"));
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

  RecipeStage name_stage(Settings& settings) const {
    const std::string command = take(settings, "command");
    RecipeStage stage{.name = take(settings, "name"), .stage = stage_named(command)};
    if (!stage.stage && command != "tokenizer")
      throw InputError("'command' must be tokenizer, pretrain, train, dpo, orpo, distill or grpo");
    if (stage.name.empty()) stage.name = command;
    if (stage.name.starts_with('.') || stage.name.find('/') != std::string::npos)
      throw InputError("its name must be that of a folder");
    if (products_.contains(stage.name))
      throw InputError("an earlier stage is called {} too; give it a name", stage.name);
    for (const char* key : {"output", "resume", "overwrite", "json", "config", "help"}) {
      if (settings.contains(key) || defaults_.contains(key)) throw InputError("a recipe's stage cannot set '{}'", key);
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
  std::string located(const std::string& key, const std::string& value) const {
    if (value.starts_with(kStagePrefix) && (key == "teacher" || key == "tokenizer")) {
      if (!product_of(value).adapter.empty())
        throw InputError("{} must be a whole model, but {} trains an adapter", key, value);
      return product_of(value).model;
    }
    const bool is_model = key == "model" || key == "teacher" || key == "tokenizer" || key == "lora";
    const bool is_file = key == "dataset" || key == "eval_dataset" || key == "model_config";
    if (key == "shards" || ((is_model || is_file) && fs::exists(folder_ / value))) return (folder_ / value).string();
    const bool on_hub = is_model ? is_hub_id(value) : key != "model_config" && is_hub_dataset(folder_, value);
    if ((is_file || is_model) && !on_hub)
      throw InputError("its {}, {}, does not exist", key, (folder_ / value).string());
    if (const size_t colon = value.find(':');
        key == "reward" && !value.starts_with("regex:") && colon != std::string::npos) {
      std::error_code ignored;
      if (const fs::path file = folder_ / value.substr(colon + 1); fs::is_regular_file(file, ignored))
        return value.substr(0, colon + 1) + file.string();
    }
    return value;
  }

  void add_argument(RecipeStage& stage, const std::string& key, const YAML::Node& node) const {
    std::string flag = "--" + key;
    std::ranges::replace(flag, '_', '-');
    if (key == "set") {
      for (const auto& [name, value] : settings_in(node, "set"))
        stage.arguments.push_back(flag + '=' + name + '=' + yaml_text(value));
    } else if (key == "reward" && node.IsSequence()) {
      for (const YAML::Node& item : node) add_argument(stage, key, item);
    } else if (const std::string value = node.IsNull() ? "false" : yaml_text(node); value != "false") {
      stage.arguments.push_back(value == "true" ? flag : flag + '=' + located(key, value));
    }
  }

  // A stage goes on from the one before, unless it names its model.
  Product chain(RecipeStage& stage, Settings& settings) {
    const bool is_new = settings.contains("model_config");
    if (is_new && !settings.contains("tokenizer") && !tokenizer_.empty())
      stage.arguments.push_back("--tokenizer=" + tokenizer_);
    if (stage.stage == Stage::Pretraining && !settings.contains("shards"))
      stage.arguments.push_back("--shards=" + (output_ / ".shards").string());
    const std::string named = take(settings, "model");
    Product start = named.empty()                     ? (is_new ? Product{} : last_)
                    : named.starts_with(kStagePrefix) ? product_of(named)
                                                      : Product{located("model", named)};
    if (const std::string adapter = take(settings, "lora"); !adapter.empty()) start.adapter = located("lora", adapter);
    const bool full = stage.stage == Stage::Pretraining ||
                      (settings.contains("fine_tune_type") && yaml_text(settings["fine_tune_type"]) == "full");
    if (full && !start.adapter.empty())
      throw InputError("it trains all weights, but would start from the adapter {}", start.adapter);
    if (!start.model.empty()) stage.arguments.push_back("--model=" + start.model);
    if (!start.adapter.empty()) stage.arguments.push_back("--lora=" + start.adapter);
    return last_ = full ? Product{stage.output.string()} : Product{start.model, stage.output.string()};
  }

  void share_time(RecipeStage& stage, const std::string& share) {
    if (share.empty()) return;
    if (seconds_ == 0) throw InputError("time_share needs the recipe's time_budget");
    const double own = Flags::parse_number(share, {.highest = 1, .above_lowest = true});
    shared_out_ += own;
    if (shared_out_ > 1 + 1e-9) throw InputError("the stages' time_share come to more than 1");
    stage.arguments.push_back(format_text("--time-budget={}", own * seconds_));
  }

  void add(Settings settings) {
    RecipeStage stage = name_stage(settings);
    if (stage.stage) {
      // A default model is where the chain starts. Pretraining has no adapter to set.
      for (const auto& [key, value] : defaults_) {
        const bool of_adapter = key == "fine_tune_type" || key.starts_with("lora") || key == "target_modules";
        const bool starts_chain = key == "model" || key == "lora" || key == "model_config";
        if (!(of_adapter && stage.stage == Stage::Pretraining) && !(starts_chain && !last_.model.empty()))
          settings.emplace(key, value);
      }
      products_[stage.name] = chain(stage, settings);
      share_time(stage, take(settings, "time_share"));
    } else {
      products_[stage.name] = {tokenizer_ = stage.output.string()};
      stage.arguments.emplace_back("train");
    }
    for (const auto& [key, value] : settings) add_argument(stage, key, value);
    stage.arguments.push_back("--output=" + stage.output.string());
    if (stage.stage) stage.arguments.insert(stage.arguments.end(), common_.begin(), common_.end());
    stages.push_back(std::move(stage));
  }

  fs::path folder_;
  fs::path output_;
  std::vector<std::string> common_;
  Settings defaults_;
  double seconds_ = 0;
  double shared_out_ = 0;
  std::map<std::string, Product> products_;
  Product last_;
  std::string tokenizer_;
};

}  // namespace

std::vector<RecipeStage> read_recipe(const fs::path& file, const std::string& output,
                                     const std::vector<std::string>& common) {
  try {
    return RecipeReader(file, output, common).stages;
  } catch (const YAML::Exception& error) {
    throw InputError("{}, line {}: not valid YAML: {}", file.string(), error.mark.line + 1, error.msg);
  } catch (const InputError& error) {
    throw InputError("{}: {}", file.string(), error.what());
  }
}

}  // namespace ferrule::cli
