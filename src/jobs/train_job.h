#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "core/stopwatch.h"
#include "jobs/disk_plan.h"
#include "jobs/run_output.h"
#include "jobs/run_settings.h"

namespace ferrule {

struct TrainResult {
  std::string output;
  TrainState state;
  RunRecord record;  // with --load-best-model-at-end, its evaluation is that of the best checkpoint
  std::optional<BestCheckpoint> best;
  std::string best_checkpoint;  // its folder
  bool stopped_early = false;
  size_t peak_bytes = 0;
  double startup_seconds = 0;  // until the first step of this process was done
  size_t cut = 0;
  size_t dropped = 0;
  size_t skipped = 0;  // bad records

  double tokens_per_s() const { return record.seconds > 0 ? static_cast<double>(record.tokens) / record.seconds : 0; }
  // As --json prints it.
  Json json() const;
};

// Constructing the job checks all its input and plans it. Until it runs, nothing is loaded, and nothing
// is written but a corpus's tokens.
class TrainJob {
 public:
  using OnProgress = std::function<void(const TrainProgress&)>;

  explicit TrainJob(TrainOptions options);

  const MemoryPlan& plan() const { return planned_.memory; }
  // Only rank 0 writes, so only it may call this.
  DiskPlan disk_plan();
  // 0 if the clock ends the run.
  int64_t total_steps() const { return options_.settings.time_budget > 0 ? 0 : order_.total_steps(); }
  bool follows() const;
  TrainResult run(const OnProgress& on_progress = {});
  // In place of run(), on every rank but the first, which alone reads and writes the output. It throws GroupEnded.
  [[noreturn]] void follow();

 private:
  std::optional<ResumedCheckpoint> inspect() const;
  ModelOptions model_options() const;
  const ModelSource* open_models();
  TrainData read_data();
  void check_resumable() const;
  void join_replicas();
  Step evaluation_data() const { return data_.evaluation ? all_records(*data_.evaluation) : Step{}; }
  RunRecord continued(RunRecord record) const;
  void restore(const ResumedCheckpoint& checkpoint, Trainer& trainer);
  void start(Trainer& trainer);
  void clear_output(RunFolder& folder);
  void end_with_best(const RunFolder& folder, Trainer& trainer, TrainResult& result);
  void save_result(RunFolder& folder, const Trainer& trainer, const TrainResult& result);
  void write_summaries(RunFolder& folder, const TrainResult& result);

  Stopwatch started_;
  TrainOptions options_;
  std::vector<JobInput> inputs_;
  std::optional<ResumedCheckpoint> resumed_;
  Runtime runtime_;
  const ModelSource* teacher_;
  TrainData data_;
  std::string eval_data_;  // its fingerprint, if there is any
  StepOrder order_;
  RunSettings settings_;
  PlannedPasses planned_;
};

}  // namespace ferrule
