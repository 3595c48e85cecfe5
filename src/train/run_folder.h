#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>

#include "core/json.h"
#include "core/os.h"

namespace ferrule {

// A run's output folder: its lock, its metrics and its checkpoints. A checkpoint is whole or absent.
class RunFolder {
 public:
  static constexpr size_t kKeptCheckpoints = 3;

  // These two only look.
  static bool holds_run(const std::filesystem::path& folder);
  static std::optional<std::filesystem::path> newest_checkpoint(const std::filesystem::path& folder);

  // Creates and locks the folder. Throws InputError if another process has it.
  explicit RunFolder(std::filesystem::path folder);

  const std::filesystem::path& path() const { return folder_; }
  std::filesystem::path metrics_path() const;

  // Removes what an earlier run wrote, and nothing else.
  void clear();
  // Drops the metrics that were logged after a checkpoint, since their steps will run again.
  void keep_metrics(uint64_t bytes);
  void log(const Json& line);
  // Makes the metrics durable, and returns their size.
  uint64_t sync_metrics();

  // `write` fills a folder, which then becomes checkpoints/step_N.
  void save_checkpoint(int64_t step, const std::function<void(const std::filesystem::path&)>& write);

 private:
  void discard(const std::filesystem::path& checkpoint);

  std::filesystem::path folder_;
  os::File lock_;
  std::optional<os::File> metrics_;
};

}  // namespace ferrule
