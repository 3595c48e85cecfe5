#pragma once

#include <memory>
#include <optional>

#include "jobs/train_options.h"

namespace ferrule {

struct TrainData {
  Dataset train;
  std::optional<Dataset> evaluation;
  size_t max_seq_len = 0;
  std::unique_ptr<Rewards> rewards;
  std::vector<int32_t> stop_ids;  // of the samples that those judge
  std::string name;
};

// Reads and checks all the data of a stage. Pretraining tokenizes its text, unless the job is only planned.
TrainData read_train_data(Runtime& runtime, const TrainOptions& options);

}  // namespace ferrule
