#include <filesystem>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/rank_launch.h"
#include "jobs/tables/training.h"
#include "jobs/train_job.h"

namespace ferrule::cli {
namespace {

std::string summary_of(const TrainResult& result) {
  std::string text =
      format_text("Trained {} steps in {} at {:.0f} tokens/s; the last loss was {:.4f}.\n", result.state.step,
                  format_duration(result.record.seconds), result.tokens_per_s(), result.record.last_loss.value_or(0));
  if (result.best) text += format_text("The best checkpoint is {}.\n", result.best_checkpoint);
  return text + format_text("Saved to {}; {} has the plots.\n", result.output,
                            (std::filesystem::path(result.output) / RunFolder::kReportFile).string());
}

}  // namespace

void show_step(const TrainJob& job, const TrainProgress& progress) {
  const std::string of_all = job.total_steps() > 0 ? format_text("/{}", job.total_steps()) : "";
  show_progress(progress.share,
                format_text("step {}{}  loss {:.4f}  {:.0f} tokens/s  {} left", progress.step, of_all, progress.loss,
                            progress.tokens_per_s, format_duration(progress.seconds_left)),
                progress.logged);
}

void train_stage(Invocation& call, Stage stage) {
  TrainingTable given(stage);
  if (!call.parse(given.table)) return;
  given.complete();
  TrainOptions& options = given.options;
  call.prepare(options.model);
  options.dataset.on_download = show_download;
  const RankLaunch ranks{call, given.table, given.ranks, given.rank_use(), options.model};
  if (ranks.run_elsewhere()) return;
  options.replicas = ranks.group();

  TrainJob job(options);
  if (job.follows()) return call.plan_only ? void() : job.follow();
  if (call.plan_only) {
    const DiskPlan disk = job.disk_plan();
    return print_plan(job.plan(), call.json, {}, &disk);
  }
  const TrainResult result = job.run([&](const TrainProgress& progress) { show_step(job, progress); });
  print(call.json ? json_text(result.json()) + '\n' : summary_of(result));
}

}  // namespace ferrule::cli
