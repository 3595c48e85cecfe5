#include "train/run_folder.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <nlohmann/json.hpp>
#include <utility>

#include "checkpoint/output_files.h"
#include "core/error.h"
#include "core/files.h"
#include "core/os_files.h"
#include "nn/config.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCheckpoints = "checkpoints";
// Where a checkpoint or the result is built or taken apart, so that neither is ever seen incomplete.
constexpr const char* kUnfinished = ".unfinished";
constexpr const char* kReserved = ".reserved";
constexpr const char* kResultNote = ".result.json";
constexpr int64_t kNoteVersion = 1;
constexpr std::array kRunFiles = {RunFolder::kMetricsFile, RunFolder::kReportFile, RunFolder::kStageFile, kResultNote};

std::optional<int64_t> step_named(const std::string& name) {
  int64_t step = -1;
  const char* last = name.data() + name.size();
  if (!name.starts_with("step_") || std::from_chars(name.data() + 5, last, step).ptr != last || step < 0) return {};
  return step;
}

bool has_claimed_name(const std::optional<ResultNote>& note, const std::string& name) {
  return is_model_file(name) || std::ranges::count(kRunFiles, name) > 0 ||
         (note && std::ranges::count(note->files, name) > 0);
}

// A discarded value if the file is no JSON.
Json json_in(const fs::path& file) {
  try {
    return read_json_file(file);
  } catch (const InputError&) {
    return Json::value_t::discarded;
  }
}

// Other programs use these two names as well.
bool is_namesake(const fs::path& file) {
  if (file.filename() == "config.json") return !json_in(file).contains("model_type");
  return file.filename() == RunFolder::kStageFile && !json_in(file).contains("arguments");
}

}  // namespace

std::optional<ResultNote> ResultNote::read(const fs::path& folder) {
  const Json stored = json_in(folder / kResultNote);
  if (!stored.contains("format_version")) return std::nullopt;
  const Config note(stored, (folder / kResultNote).string());
  if (note.count("format_version") != kNoteVersion)
    note.refuse("format_version", "so a newer Ferrule wrote it; upgrade");
  return ResultNote{note.count("step"), note.texts("files"), note.texts("digests")};
}

std::map<int64_t, fs::path> RunFolder::checkpoints(const fs::path& folder) {
  std::map<int64_t, fs::path> found;
  std::error_code no_folder;
  for (const fs::path& entry : fs::directory_iterator(folder / kCheckpoints, no_folder)) {
    if (const auto step = step_named(entry.filename().string())) found[*step] = entry;
  }
  return found;
}

std::optional<fs::path> RunFolder::newest_checkpoint(const fs::path& folder) {
  const auto found = checkpoints(folder);
  if (found.empty()) return std::nullopt;
  return found.rbegin()->second;
}

bool RunFolder::claims(const fs::path& folder, const fs::path& place) {
  const auto first_name_in = [&](const fs::path& outer) {
    return is_within(place, outer) ? place.lexically_relative(outer).begin()->string() : "";
  };
  const std::string name = first_name_in(folder);
  const std::string checkpoint = first_name_in(resolved(folder / kCheckpoints));
  return has_claimed_name(std::nullopt, name) || name == kUnfinished || name == kReserved || name == ".lock" ||
         checkpoint == "." || checkpoint == kUnfinished || step_named(checkpoint);
}

std::vector<fs::path> RunFolder::contents(const fs::path& folder) {
  const std::optional<ResultNote> note = ResultNote::read(folder);
  std::vector<fs::path> found =
      entries_in(folder, [&](const std::string& name) { return has_claimed_name(note, name); });
  std::erase_if(found, is_namesake);
  // The weights go first and the note last, so that what a crash leaves passes for no model, and can still be cleared.
  std::ranges::stable_sort(found, {}, [](const fs::path& file) {
    return is_weights_file(file.filename().string()) ? 0 : file.filename() == kResultNote ? 2 : 1;
  });
  for (const auto& [step, checkpoint] : checkpoints(folder)) found.push_back(checkpoint);
  return found;
}

std::vector<fs::path> RunFolder::leftovers(const fs::path& folder) {
  return {folder / kReserved, folder / kUnfinished, folder / kCheckpoints / kUnfinished};
}

RunFolder::RunFolder(fs::path folder)
    : folder_(std::move(folder)),
      lock_(lock_folder(folder_,
                        format_text("another process is training into {}; choose another --output", folder_.string()))),
      metrics_(folder_ / kMetricsFile) {
  remove_leftovers();
}

RunFolder::~RunFolder() { remove_leftovers(); }

void RunFolder::remove_leftovers() noexcept {
  std::error_code ignored;
  for (const fs::path& leftover : leftovers(folder_)) fs::remove_all(leftover, ignored);
}

fs::path RunFolder::checkpoint_path(int64_t step) const {
  return folder_ / kCheckpoints / format_text("step_{}", step);
}

void RunFolder::clear() {
  for (const auto& [step, checkpoint] : checkpoints(folder_)) discard_checkpoint(step);
  for (const fs::path& entry : contents(folder_)) fs::remove_all(entry);
}

void RunFolder::reserve(uint64_t bytes) {
  const std::error_code failure = os::allocate_file(folder_ / kReserved, bytes);
  if (!failure) return;
  fs::remove(folder_ / kReserved);
  // Not every file system can set space aside. The plan has then still found the room.
  if (failure != std::errc::no_space_on_device && failure.value() != EDQUOT) return;
  const uint64_t available = free_bytes_at(folder_);
  throw MemoryError(
      format_text("the result needs {} of disk space in {}, which cannot be had: {}. Make room, or choose "
                  "another --output",
                  format_bytes(bytes), folder_.string(), failure.message()),
      bytes, available);
}

void RunFolder::save_checkpoint(int64_t step, const Write& write) {
  const fs::path unfinished = folder_ / kCheckpoints / kUnfinished;
  try {
    fs::create_directories(unfinished);
    write(unfinished);
    fs::rename(unfinished, checkpoint_path(step));
  } catch (const std::exception&) {
    std::error_code ignored;
    fs::remove_all(unfinished, ignored);
    throw;
  }
  os::sync_folder(unfinished.parent_path());
  os::sync_folder(folder_);
}

void RunFolder::keep_checkpoints(size_t count, std::optional<int64_t> best_step) {
  const auto kept = checkpoints(folder_);
  size_t left = kept.size();
  for (const auto& [step, checkpoint] : kept) {
    if (left <= count || step == best_step || step == kept.rbegin()->first) continue;
    discard_checkpoint(step);
    --left;
  }
}

bool RunFolder::make_room(uint64_t bytes, std::optional<int64_t> best_step) {
  const uint64_t available = free_bytes_at(folder_ / kCheckpoints);
  if (available >= bytes) return true;
  const auto kept = checkpoints(folder_);
  for (const auto& [step, checkpoint] : kept) {
    if (step == best_step || step == kept.rbegin()->first || available + bytes_in(checkpoint) < bytes) continue;
    discard_checkpoint(step);
    return true;
  }
  return false;
}

void RunFolder::discard_checkpoint(int64_t step) {
  const fs::path unfinished = folder_ / kCheckpoints / kUnfinished;
  fs::remove_all(unfinished);
  fs::rename(checkpoints(folder_).at(step), unfinished);
  fs::remove_all(unfinished);
}

void RunFolder::save_result(int64_t step, const Write& write) {
  remove_leftovers();
  const fs::path unfinished = folder_ / kUnfinished;
  fs::create_directories(unfinished);
  write(unfinished);

  std::vector<fs::path> files = entries_in(unfinished, [](const std::string&) { return true; });
  std::ranges::stable_partition(files, [](const fs::path& file) { return !is_weights_file(file.filename().string()); });
  ResultNote note{.step = step};
  for (const fs::path& file : files) {
    note.files.push_back(file.filename().string());
    for (const fs::path& version : {file, folder_ / file.filename()}) {
      if (fs::is_regular_file(version)) note.digests.push_back(digest_of(version));
    }
  }
  const std::optional<ResultNote> before = ResultNote::read(folder_);
  const auto is_stale = [&](const std::string& name) {
    return before && std::ranges::count(before->files, name) > 0 && std::ranges::count(note.files, name) == 0;
  };
  for (const fs::path& file : entries_in(folder_, is_stale)) fs::remove_all(file);
  write_json_file(folder_ / kResultNote,
                  {{"format_version", kNoteVersion}, {"step", step}, {"files", note.files}, {"digests", note.digests}});
  for (const fs::path& file : files) {
    if (fs::is_directory(file)) fs::remove_all(folder_ / file.filename());
    if (&file == &files.back()) os::sync_folder(folder_);
    fs::rename(file, folder_ / file.filename());
  }
  fs::remove(unfinished);
  os::sync_folder(folder_);
}

}  // namespace ferrule
