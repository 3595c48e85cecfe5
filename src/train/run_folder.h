#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/os.h"
#include "train/metrics_log.h"

namespace ferrule {

// What a run last wrote as its result, which it notes in a hidden file beside it.
struct ResultNote {
  int64_t step = 0;  // that the run had reached
  std::vector<std::string> files;
  // Of those files, and of the ones that they replaced: a crash while they are moved may leave either.
  std::vector<std::string> digests;

  // Empty if there is none, or if it is damaged. Throws InputError for a newer format.
  static std::optional<ResultNote> read(const std::filesystem::path& folder);
};

// A run's output folder: its lock, metrics, checkpoints and result. A checkpoint is whole or absent.
class RunFolder {
 public:
  using Write = std::function<void(const std::filesystem::path& folder)>;

  static constexpr const char* kMetricsFile = "metrics.jsonl";
  static constexpr const char* kReportFile = "report.html";
  static constexpr const char* kStageFile = "stage.json";  // a recipe's

  // These static functions change nothing in the folder, and need no lock.
  static std::map<int64_t, std::filesystem::path> checkpoints(const std::filesystem::path& folder);
  static std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& folder);
  // Whether a run in the folder may write, replace or remove that place. Both must be resolved.
  static bool claims(const std::filesystem::path& folder, const std::filesystem::path& place);
  // All that clear() removes: the files of a run or a model, and no others.
  static std::vector<std::filesystem::path> contents(const std::filesystem::path& folder);
  // What a killed run left half done, which the next one removes.
  static std::vector<std::filesystem::path> leftovers(const std::filesystem::path& folder);

  // Creates and locks the folder. Throws InputError if another process has it.
  explicit RunFolder(std::filesystem::path folder);
  RunFolder(const RunFolder&) = delete;
  RunFolder& operator=(const RunFolder&) = delete;
  ~RunFolder();

  const std::filesystem::path& path() const { return folder_; }
  std::filesystem::path checkpoint_path(int64_t step) const;
  MetricsLog& metrics() { return metrics_; }

  void clear();
  // Holds disk space for the result, which neither checkpoints nor other programs can then take. Throws MemoryError.
  void reserve(uint64_t bytes);

  // `write` fills a folder, which then becomes checkpoints/step_N. If it throws, nothing has changed.
  void save_checkpoint(int64_t step, const Write& write);
  // Removes the oldest until `count` are left, but never the newest or the best.
  void keep_checkpoints(size_t count, std::optional<int64_t> best_step);
  // Whether a checkpoint of that size fits, if need be in place of one that is neither the newest nor the best.
  bool make_room(uint64_t bytes, std::optional<int64_t> best_step);
  void discard_checkpoint(int64_t step);

  // `write` fills a folder, whose files then move here, the weights last.
  void save_result(int64_t step, const Write& write);

 private:
  void remove_leftovers() noexcept;

  std::filesystem::path folder_;
  os::File lock_;
  MetricsLog metrics_;
};

}  // namespace ferrule
