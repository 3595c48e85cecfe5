#include "train/checkpoint.h"

#include <nlohmann/json.hpp>

#include "core/log.h"
#include "train/checkpoint_v1.h"
#include "train/run_folder.h"

namespace ferrule {
namespace {

constexpr const char* kStateFile = "state.json";

Json or_null(const std::optional<double>& value) { return value ? Json(*value) : Json(); }

std::optional<double> optional_number(const Config& section, const char* key) {
  if (!section.has(key)) return std::nullopt;
  return section.number(key);
}

Figures figures_in(const Config& section) {
  Figures figures;
  for (const auto& [name, value] : section.json().items()) {
    if (section.has(name)) figures[name] = section.number(name);
  }
  return figures;
}

// For totals that outgrow Config::count.
int64_t total(const Config& section, const char* key) {
  const double value = section.number(key);
  if (value < 0 || value > 0x1p62) section.refuse(key, "but must be a count");
  return static_cast<int64_t>(value);
}

}  // namespace

std::optional<double> RunRecord::score() const {
  const auto reward = eval_figures.find("reward");
  return eval_loss || reward == eval_figures.end() ? eval_loss : -reward->second;
}

CheckpointState CheckpointState::read(const std::filesystem::path& checkpoint) {
  const Config file = Config::read(checkpoint / kStateFile);
  const int64_t format = file.size("format_version");
  if (format > kFormatVersion) file.refuse("format_version", "so a newer Ferrule wrote it; upgrade to resume");
  const Config train = file.section("train");
  const Config record = file.section("record");
  const Config plan = file.section("plan");
  return {.settings = format == 1 ? migrated_from_v1(file.section("settings")) : file.section("settings"),
          .train = {.step = train.count("step"),
                    .cursor = {train.count("epoch"), train.count("record")},
                    .skipped = train.count("skipped"),
                    .skipped_in_a_row = train.count("skipped_in_a_row"),
                    .loss_scale_halvings = train.count("loss_scale_halvings"),
                    .rollbacks = train.count("rollbacks", 0),
                    .seconds = train.number("seconds", 0),
                    .usual_loss = train.number("usual_loss", 0)},
          .record = {.metrics_bytes = static_cast<uint64_t>(total(record, "metrics_bytes")),
                     .evaluated_step = record.count("evaluated_step", -1),
                     .tokens = total(record, "tokens"),
                     .seconds = record.number("seconds"),
                     .first_loss = optional_number(record, "first_loss"),
                     .last_loss = optional_number(record, "last_loss"),
                     .eval_loss = optional_number(record, "eval_loss"),
                     .eval_figures = figures_in(record.section("eval_figures")),
                     .eval_data = record.text("eval_data", ""),
                     .best_score = optional_number(record, "best_score"),
                     .evaluations_without_gain = record.count("evaluations_without_gain", 0)},
          .plan = {plan.size("micro_tokens"), plan.size("head_rows"), plan.flag("recompute", false), 0,
                   plan.size("samples", 1)},
          .threads = plan.size("threads"),
          .format = format,
          .unrecorded = format == 1 ? unrecorded_in_v1() : std::vector<std::string>()};
}

void CheckpointState::write(const std::filesystem::path& checkpoint) const {
  write_json_file(checkpoint / kStateFile,
                  {{"format_version", kFormatVersion},
                   {"settings", settings.json()},
                   {"train",
                    {{"step", train.step},
                     {"epoch", train.cursor.epoch},
                     {"record", train.cursor.record},
                     {"skipped", train.skipped},
                     {"skipped_in_a_row", train.skipped_in_a_row},
                     {"loss_scale_halvings", train.loss_scale_halvings},
                     {"rollbacks", train.rollbacks},
                     {"seconds", train.seconds},
                     {"usual_loss", train.usual_loss}}},
                   {"record",
                    {{"metrics_bytes", record.metrics_bytes},
                     {"evaluated_step", record.evaluated_step < 0 ? Json() : Json(record.evaluated_step)},
                     {"tokens", record.tokens},
                     {"seconds", record.seconds},
                     {"first_loss", or_null(record.first_loss)},
                     {"last_loss", or_null(record.last_loss)},
                     {"eval_loss", or_null(record.eval_loss)},
                     {"eval_figures", record.eval_figures},
                     {"eval_data", record.eval_data},
                     {"best_score", or_null(record.best_score)},
                     {"evaluations_without_gain", record.evaluations_without_gain}}},
                   {"plan",
                    {{"micro_tokens", plan.micro_tokens},
                     {"head_rows", plan.head_rows},
                     {"recompute", plan.recompute},
                     {"samples", plan.samples},
                     {"threads", threads}}}});
}

std::optional<BestCheckpoint> find_best_checkpoint(const std::filesystem::path& run, const std::string& eval_data) {
  std::optional<BestCheckpoint> best;
  for (const auto& [step, checkpoint] : RunFolder::checkpoints(run)) {
    try {
      const RunRecord record = CheckpointState::read(checkpoint).record;
      const bool comparable = eval_data.empty() || record.eval_data.empty() || record.eval_data == eval_data;
      const std::optional<double> score = step > 0 && record.evaluated_step == step ? record.score() : std::nullopt;
      if (comparable && score && (!best || *score < best->score)) best = {step, *score};
    } catch (const InputError& error) {
      notice("{} cannot be the best checkpoint: {}", checkpoint.string(), error.what());
    }
  }
  return best;
}

}  // namespace ferrule
