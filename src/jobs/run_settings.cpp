#include "jobs/run_settings.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/random.h"
#include "jobs/tables/training.h"

namespace ferrule {
namespace {

Json as_json(const settings::Value& value) {
  return std::visit(
      []<class Type>(const Type& own) {
        if constexpr (std::is_same_v<Type, std::monostate>) {
          return Json();
        } else {
          return Json(own);
        }
      },
      value);
}

std::string digest(uint64_t fingerprint) { return format_text("fingerprint {:016x}", fingerprint); }

// A program is left out, so that a run can go on with a repaired one.
std::vector<std::string> built_in_rewards(const RewardOptions& rewards) {
  std::vector<std::string> kinds = rewards.kinds;
  std::erase_if(kinds, [](const std::string& kind) { return kind.starts_with("exec:"); });
  return kinds;
}

// Rewards read more of a record than its prompt, such as the answer.
uint64_t fingerprint_of_fields(const Dataset& data) {
  uint64_t key = 0;
  for (const Record& record : data.records) {
    // With its keys sorted and without the file's own spacing.
    key = random_key(
        key, nlohmann::json::parse(record.json, nullptr, false).dump(-1, ' ', false, Json::error_handler_t::replace));
  }
  return key;
}

}  // namespace

// Causes are added before their effects, since a refusal names the first difference.
struct RunSettings::Collector {
  Collector(Runtime& runtime, const TrainOptions& options, const TrainData& data, const ModelSource* teacher,
            int64_t total_steps) {
    const ObjectiveSettings& objective = options.settings.objective;
    add("stage", "the command", name_of(objective.stage));
    add("custom_loss", "the use of a custom loss", static_cast<bool>(objective.custom_loss), false);
    const TrainingTable own(options);
    const TrainingTable fresh(objective.stage);
    for (const settings::Setting& row : own.table.rows()) {
      if (row.changes == settings::Changes::Result && row.effect.empty())
        add(row.key(), row.flag(), as_json(row.get()), as_json(fresh.table.find(row.flag())->get()));
    }
    add_model(runtime, teacher);
    add_data(options, data, total_steps);
    for (const settings::Setting& row : own.table.rows()) {
      if (!row.effect.empty() && !values.contains(row.effect))
        throw Error("{} is declared to change '{}', which no checkpoint stores", row.flag(), row.effect);
    }
  }

  void add(const std::string& key, const std::string& name, Json value, Json fallback = nullptr) {
    values[key] = std::move(value);
    defaults[key] = std::move(fallback);
    names[key] = name;
  }

  void add_model(Runtime& runtime, const ModelSource* teacher) {
    const auto& adapter = runtime.source().adapter();
    add("dtype", "--dtype", name_of(runtime.dtype()));
    add("quantization", "--quantize or --quantization", runtime.source().quantization());
    add("lora_r", "--lora-r", adapter ? Json(adapter->rank) : Json());
    add("lora_alpha", "--lora-alpha", adapter ? Json(adapter->alpha) : Json());
    add("lora_dropout", "--lora-dropout", adapter ? Json(adapter->dropout) : Json());
    add("use_rslora", "--use-rslora", adapter ? Json(adapter->rslora) : Json());
    add("target_modules", "--target-modules", adapter ? Json(adapter->target_modules) : Json());
    add("model", "--model or --lora", digest(runtime.source().fingerprint()));
    add("teacher", "--teacher", teacher != nullptr ? Json(digest(teacher->fingerprint())) : Json());
  }

  void add_data(const TrainOptions& options, const TrainData& data, int64_t total_steps) {
    const TrainSettings& train = options.settings;
    add("max_seq_len", "--max-seq-len", data.train.cut > 0 ? Json(data.max_seq_len) : Json());
    add("dataset", "the data of --dataset", digest(data.train.fingerprint));
    add("records_per_step",
        train.objective.stage == Stage::Pretraining ? "the windows in a step (--batch-size or --tokens-per-step)"
                                                    : "--batch-size times --gradient-accumulation-steps",
        train.batching.tokens_per_step > 0 ? 0 : train.batching.records_per_step);
    add("total_steps", "the number of steps (--epochs or --max-steps)",
        train.schedule.depends_on_total() ? Json(total_steps) : Json());
    for (size_t loss = 0; loss < RouterLossSettings::kCount; ++loss) {
      const std::string key(RouterLossSettings::kKeys.at(loss));
      add(key, "the weight " + key, train.router_losses.weights.at(loss), 0);
    }
    if (train.objective.stage != Stage::Grpo) return;
    add("reward", "the built-in checks of --reward", built_in_rewards(options.rewards));
    add("reward_data", "the data of --dataset", digest(fingerprint_of_fields(data.train)));
  }

  Json values = Json::object(), defaults = Json::object(), names = Json::object();
};

RunSettings::RunSettings(Runtime& runtime, const TrainOptions& options, const TrainData& data,
                         const ModelSource* teacher, int64_t total_steps)
    : RunSettings(Collector(runtime, options, data, teacher, total_steps)) {}

RunSettings::RunSettings(const Collector& collected)
    : values_(collected.values, "the run's settings"),
      defaults_(collected.defaults, "their defaults"),
      names_(collected.names, "their names") {}

std::optional<RunSettings::Difference> RunSettings::difference_from(const Config& other,
                                                                    const std::vector<std::string>& unrecorded) const {
  for (const auto& [key, ours] : values_.json().items()) {
    const Json theirs = other.json().value(key, defaults_.json().at(key));
    if (theirs != ours && std::ranges::count(unrecorded, key) == 0)
      return Difference{key, names_.text(key), json_text(theirs), json_text(ours)};
  }
  for (const auto& [key, theirs] : other.json().items()) {
    if (!values_.json().contains(key))
      return Difference{key, format_text("'{}', a setting of a newer Ferrule,", key), json_text(theirs), "none"};
  }
  return std::nullopt;
}

}  // namespace ferrule
