#pragma once

#include <optional>
#include <string>
#include <vector>

#include "jobs/train_data.h"

namespace ferrule {

// All that changes a run's result, derived from its table of settings. A run resumes only with the same.
//
// A key is a setting's name, as in "learning_rate", or that of an effect which the table names, as in "dataset" for the
// tokens that all flags for data give. Keys are part of the checkpoint's format.
class RunSettings {
 public:
  RunSettings(Runtime& runtime, const TrainOptions& options, const TrainData& data, const ModelSource* teacher,
              int64_t total_steps);

  const Config& values() const { return values_; }

  struct Difference {
    std::string key;
    std::string name;  // as the user knows it
    std::string theirs, ours;
  };
  // The first. A setting that `other` lacks did not exist yet, and counts as its default unless it is `unrecorded`.
  std::optional<Difference> difference_from(const Config& other, const std::vector<std::string>& unrecorded = {}) const;

 private:
  struct Collector;
  explicit RunSettings(const Collector& collected);

  Config values_, defaults_, names_;
};

}  // namespace ferrule
