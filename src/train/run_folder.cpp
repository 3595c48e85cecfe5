#include "train/run_folder.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/files.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr const char* kMetrics = "metrics.jsonl";
constexpr const char* kCheckpoints = "checkpoints";
// Where a checkpoint is built or taken apart, so that no step_N is ever incomplete.
constexpr const char* kUnfinished = ".unfinished";
constexpr std::array kResults = {kMetrics, "adapter_model.safetensors", "adapter_config.json", "model.safetensors",
                                 "report.html"};

std::map<int64_t, fs::path> checkpoints_in(const fs::path& folder) {
  std::map<int64_t, fs::path> found;
  if (!fs::is_directory(folder / kCheckpoints)) return found;
  for (const auto& entry : fs::directory_iterator(folder / kCheckpoints)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with("step_")) continue;
    int64_t step = -1;
    const char* last = name.data() + name.size();
    if (std::from_chars(name.data() + 5, last, step).ptr == last && step >= 0) found[step] = entry.path();
  }
  return found;
}

}  // namespace

bool RunFolder::holds_run(const fs::path& folder) {
  const auto has_content = [&](const char* name) { return fs::exists(folder / name) && !fs::is_empty(folder / name); };
  return newest_checkpoint(folder) || std::ranges::any_of(kResults, has_content);
}

std::optional<fs::path> RunFolder::newest_checkpoint(const fs::path& folder) {
  const auto found = checkpoints_in(folder);
  if (found.empty()) return std::nullopt;
  return found.rbegin()->second;
}

RunFolder::RunFolder(fs::path folder)
    : folder_(std::move(folder)),
      lock_(lock_folder(
          folder_, format_text("another process is training into {}; choose another --output", folder_.string()))) {}

fs::path RunFolder::metrics_path() const { return folder_ / kMetrics; }

void RunFolder::clear() {
  for (const auto& [step, checkpoint] : checkpoints_in(folder_)) discard(checkpoint);
  for (const char* name : kResults) fs::remove(folder_ / name);
  keep_metrics(0);
}

void RunFolder::keep_metrics(uint64_t bytes) {
  metrics_.emplace(metrics_path(), os::File::Mode::Append);
  if (metrics_->size() > bytes) fs::resize_file(metrics_path(), bytes);
}

void RunFolder::log(const Json& line) { metrics_.value().write(json_text(line) + '\n'); }

uint64_t RunFolder::sync_metrics() {
  metrics_.value().sync();
  return metrics_.value().size();
}

void RunFolder::save_checkpoint(int64_t step, const std::function<void(const fs::path&)>& write) {
  const fs::path unfinished = folder_ / kCheckpoints / kUnfinished;
  const fs::path finished = folder_ / kCheckpoints / format_text("step_{}", step);
  try {
    fs::remove_all(unfinished);
    fs::create_directories(unfinished);
    write(unfinished);
    fs::rename(unfinished, finished);
    os::sync_folder(finished.parent_path());
    os::sync_folder(folder_);
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove_all(unfinished, ignored);
    const auto newest = newest_checkpoint(folder_);
    throw Error("the checkpoint of step {} was not saved: {}. {}", step, error.what(),
                newest ? newest->string() + " is whole; make room and go on with --resume" : "Make room and run again");
  }
  auto kept = checkpoints_in(folder_);
  for (; kept.size() > kKeptCheckpoints; kept.erase(kept.begin())) discard(kept.begin()->second);
}

void RunFolder::discard(const fs::path& checkpoint) {
  const fs::path unfinished = folder_ / kCheckpoints / kUnfinished;
  fs::remove_all(unfinished);
  fs::rename(checkpoint, unfinished);
  fs::remove_all(unfinished);
}

}  // namespace ferrule
