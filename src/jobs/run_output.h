#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "jobs/train_options.h"
#include "settings/table.h"

// What a run may do to its output: which files it must leave alone, and what it goes on from.
namespace ferrule {

// The output holds something that the job would have to replace, which only --overwrite allows.
class OutputInUse : public InputError {
 public:
  using InputError::InputError;
};

// A file or folder that a job reads.
struct JobInput {
  std::string flag;
  settings::Path kind;
  std::filesystem::path path;

  // Of a model's folder, those that make the model. Of a folder of data, all that are not hidden or within `output`.
  std::vector<std::filesystem::path> files(const std::filesystem::path& output) const;
};
// The files and folders that the table's settings name, as far as they exist.
std::vector<JobInput> inputs_of(const settings::Table& table);

struct ResumedCheckpoint {
  std::filesystem::path folder;
  CheckpointState state;

  // Throws InputError that names the checkpoint if it is damaged.
  static std::optional<ResumedCheckpoint> newest_in(const std::filesystem::path& output);
};

// These only look, and throw InputError. The first refuses a run that could replace one of those inputs, even with
// --overwrite. The second gives the checkpoint to resume from, if any.
void protect_inputs(const TrainOptions& options, const std::vector<JobInput>& inputs);
std::optional<ResumedCheckpoint> inspect_output(const TrainOptions& options);

// Tokens of an earlier run's corpus in the output, which this run does not read.
std::vector<std::filesystem::path> stale_shards(const TrainOptions& options, const std::vector<JobInput>& inputs);

// Writes --log-metrics, unless that file has meanwhile become something else.
void copy_metrics(const TrainOptions& options, const std::filesystem::path& metrics);

}  // namespace ferrule
