#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "train/checkpoint.h"
#include "train/run_folder.h"

namespace ferrule {

// In steps; 0 means only at the end.
struct Cadence {
  int64_t logging = 10;
  int64_t evaluation = 100;
  int64_t saving = 100;
};

struct TrainProgress {
  int64_t step = 0;
  int64_t total_steps = 0;
  double loss = 0;
  double tokens_per_s = 0;
  double seconds_left = 0;
  bool logged = false;
};

// The one training loop: steps, metrics, evaluation, checkpoints and stopping.
struct TrainingLoop {
  static constexpr int64_t kMaxSkippedInARow = 5;

  Trainer& trainer;
  RunFolder& folder;
  RunRecord& record;
  Cadence cadence;
  int64_t total_steps;
  Sequences evaluation_data;
  std::function<size_t()> peak_bytes;
  std::function<void(const std::filesystem::path&)> write_checkpoint;
  std::function<void(const TrainProgress&)> on_progress;

  // Saves a checkpoint before it throws Interrupted. Throws Error after too many skipped steps in a row.
  void run();
};

}  // namespace ferrule
