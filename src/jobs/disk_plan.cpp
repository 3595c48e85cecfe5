#include "jobs/disk_plan.h"

#include <algorithm>

#include "checkpoint/output_files.h"
#include "core/error.h"
#include "jobs/export.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kHeaderBytes = 200;  // for one tensor in a safetensors file
// The report and the run's own notes, and what the disk's blocks round files up by.
constexpr uint64_t kSmallFilesBytes = 128 << 10;

int64_t most_checkpoints(const TrainOptions& options, int64_t steps, bool evaluates) {
  const Cadence& cadence = options.cadence;
  const auto times = [&](int64_t every) { return every > 0 ? (steps - 1) / every : 0; };
  const bool by_clock =
      options.settings.time_budget > 0 || cadence.saving_seconds > 0 || cadence.evaluation_seconds > 0;
  const int64_t saved = std::min(steps, 1 + times(cadence.saving) + (evaluates ? times(cadence.evaluation) : 0)) +
                        (options.recovery.rollbacks > 0 ? 1 : 0);
  // With no limit and a clock, nobody knows how many there will be.
  if (options.keeping.limit == 0) return options.settings.time_budget > 0 ? 1 : saved;
  // A new one is whole before an old one goes.
  const int64_t at_once = std::max<int64_t>(options.keeping.limit, evaluates ? 2 : 1) + 1;
  const int64_t there = options.resume ? std::ssize(RunFolder::checkpoints(options.output)) : 0;
  return std::min(by_clock ? at_once : saved, std::max<int64_t>(1, at_once - there));
}

}  // namespace

std::string DiskPlan::shortage() const {
  if (!fits()) {
    return format_text(
        "the result needs {} of disk space in {}, and {} are free. Make room, or choose another --output",
        format_bytes(result_bytes), folder, format_bytes(available_bytes));
  }
  if (wanted_bytes() <= available_bytes) return "";
  const uint64_t room = (available_bytes - result_bytes) / checkpoint_bytes;
  return format_text("the {} that are free in {} hold the result of {}, and {} of the {} checkpoints of {}. {}",
                     format_bytes(available_bytes), folder, format_bytes(result_bytes), room, checkpoints,
                     format_bytes(checkpoint_bytes),
                     room == 0 ? "Steps that are in no checkpoint cannot be resumed" : "Fewer are kept");
}

void DiskPlan::require_fit() const {
  if (!fits()) throw MemoryError(shortage(), result_bytes, available_bytes);
}

DiskPlan plan_disk(Runtime& runtime, const TrainOptions& options, int64_t steps, bool evaluates) {
  const uint64_t beside = kSmallFilesBytes + exported_text_bytes(runtime);
  DiskPlan plan{.folder = options.output,
                .result_bytes = beside,
                .checkpoint_bytes = beside,
                .checkpoints = most_checkpoints(options, steps, evaluates),
                .available_bytes = free_bytes_at(options.output)};
  for (const Parameter& parameter : runtime.model().parameters()) {
    if (!parameter.trained) continue;
    const uint64_t values = parameter.rows() * parameter.cols();
    const uint64_t headers = kHeaderBytes * parameter.slices.size() * std::max<int64_t>(1, parameter.experts);
    // An adapter is written in float32. A checkpoint has that, and two moments.
    plan.result_bytes += headers + values * size_of(options.full && !parameter.float32 ? runtime.dtype() : DType::F32);
    plan.checkpoint_bytes += 3 * (headers + values * sizeof(float));
  }
  const fs::path output = resolved(options.output);
  for (const fs::path& freed : RunFolder::leftovers(output)) plan.available_bytes += bytes_in(freed);
  if (!options.overwrite) return plan;
  for (const fs::path& freed : RunFolder::contents(output)) plan.available_bytes += bytes_in(freed);
  return plan;
}

}  // namespace ferrule
