#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "nn/config.h"
#include "train/trainer.h"

namespace ferrule {

// What a run has reported so far.
struct RunRecord {
  uint64_t metrics_bytes = 0;
  int64_t evaluated_step = -1;
  int64_t tokens = 0;
  double seconds = 0;  // of steps, without evaluation and saving
  std::optional<double> first_loss;
  std::optional<double> last_loss;
  std::optional<double> eval_loss;
  Figures eval_figures;
  std::string eval_data;  // the fingerprint of what was evaluated, if it is known
  std::optional<double> best_score;
  int64_t evaluations_without_gain = 0;

  // Of the last evaluation, where lower is better: the loss, or for GRPO minus the reward.
  std::optional<double> score() const;
};

// A checkpoint's state.json. Beside it lie the float32 masters, as an adapter or a model, and the moments.
struct CheckpointState {
  static constexpr int64_t kFormatVersion = 2;
  static constexpr const char* kMomentsFile = "optimizer.safetensors";

  Config settings;  // all that changes the result, by the keys of jobs/run_settings.h
  TrainState train;
  RunRecord record;
  PassPlan plan;
  int64_t threads = 0;
  int64_t format = kFormatVersion;      // that it was read from
  std::vector<std::string> unrecorded;  // settings that a run of that format could have, but did not store

  // An older format is brought up to date in memory.
  static CheckpointState read(const std::filesystem::path& checkpoint);
  void write(const std::filesystem::path& checkpoint) const;
};

struct BestCheckpoint {
  int64_t step = 0;
  double score = 0;
};

// Of the checkpoints in a run's folder that were evaluated on that data, the first with the lowest score.
std::optional<BestCheckpoint> find_best_checkpoint(const std::filesystem::path& run, const std::string& eval_data);

}  // namespace ferrule
