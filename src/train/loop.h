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
  // Also after so many seconds, unless they are 0.
  double evaluation_seconds = 0;
  double saving_seconds = 0;
  bool evaluates_first = false;
};

// A step diverges if its loss or gradients are not finite, or its loss is past `factor` times the usual.
struct Recovery {
  int64_t rollbacks = 0;  // to the last checkpoint; with none, such steps are only skipped
  double factor = 0;      // 0 for no limit
};

// Which checkpoints stay, and what the best of them decides.
struct Keeping {
  int64_t limit = 3;     // the newest and the best stay even past it; 0 keeps all
  int64_t patience = 0;  // evaluations in a row without a gain that end the run; 0 for no limit
  bool ends_with_best = false;
};

struct TrainProgress {
  int64_t step = 0;
  double share = 0;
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
  Recovery recovery;
  Keeping keeping;
  Step evaluation_data;
  uint64_t checkpoint_bytes = 0;
  std::function<size_t()> peak_bytes;
  // A checkpoint's weights and moments, and its state.json.
  RunFolder::Write write_tensors, write_state;
  // Loads the newest checkpoint into the trainer and the record.
  std::function<void()> read_checkpoint;
  std::function<void(const TrainProgress&)> on_progress;
  std::optional<BestCheckpoint> best;  // which run() keeps up to date

  // When it returns, or throws Interrupted, StepError or RankLost, the weights give a finite loss, and are saved as a
  // checkpoint if the disk takes one. Throws Error if they diverge beyond recovery.
  void run();
};

}  // namespace ferrule
