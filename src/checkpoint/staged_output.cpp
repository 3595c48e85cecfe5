#include "checkpoint/staged_output.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>
#include <utility>

#include "checkpoint/adapter/stored_adapter.h"
#include "checkpoint/model_files.h"
#include "checkpoint/output_files.h"
#include "core/error.h"
#include "core/files.h"

namespace ferrule {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kStagingSuffix = ".ferrule-partial";
constexpr const char* kLockFile = ".lock";
constexpr const char* kTemplatesFolder = "additional_chat_templates";
constexpr std::array kCompanions = {"generation_config.json",
                                    "tokenizer.json",
                                    "tokenizer_config.json",
                                    "special_tokens_map.json",
                                    "added_tokens.json",
                                    "chat_template.jinja",
                                    "chat_template.json",
                                    "tokenizer.model",
                                    "vocab.json",
                                    "merges.txt"};

// Empty if there is no such folder.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::error_code ignored;
  std::vector<fs::path> entries(fs::directory_iterator(folder, ignored), fs::directory_iterator{});
  std::ranges::sort(entries);
  return entries;
}

bool is_same(const fs::path& a, const fs::path& b) {
  std::error_code ignored;
  return fs::equivalent(a, b, ignored);
}

bool would_replace(const OutputTarget& target, const fs::path& input_folder) {
  if (target.only_file.empty() && is_same(target.folder, input_folder)) return true;
  return std::ranges::any_of(entries_of(input_folder), [&](const fs::path& entry) {
    std::error_code ignored;
    if (entry.extension() != ".safetensors" && !is_model_file(entry.filename().string())) return false;
    return target.only_file.empty() ? is_same(target.folder, fs::canonical(entry, ignored).parent_path())
                                    : is_same(target.path(), entry);
  });
}

}  // namespace

PlannedFile PlannedFile::whole(std::string name, std::string contents) {
  const uint64_t size = contents.size();
  return {std::move(name), std::move(contents), size};
}

std::vector<PlannedFile> companion_files(const fs::path& folder,
                                         const std::function<bool(const std::string& name)>& is_wanted) {
  std::vector<std::string> names(kCompanions.begin(), kCompanions.end());
  for (const fs::path& entry : entries_of(folder / kTemplatesFolder)) {
    if (entry.extension() == ".jinja") names.push_back((kTemplatesFolder / entry.filename()).string());
  }
  std::vector<PlannedFile> files;
  for (const std::string& name : names) {
    if (is_wanted(name) && fs::is_regular_file(folder / name))
      files.push_back(PlannedFile::whole(name, read_file(folder / name)));
  }
  return files;
}

void remove_model_files(const fs::path& folder) {
  // The configs go first, so that a power cut leaves nothing that passes for a model.
  for (const char* config : {"config.json", kAdapterConfigFile}) fs::remove(folder / config);
  for (const fs::path& entry : entries_of(folder)) {
    if (is_model_file(entry.filename().string())) fs::remove_all(entry);
  }
}

void OutputTarget::check(std::span<const fs::path> input_folders) const {
  // Resolved, since "new/../model" names nothing until "new" has been made.
  std::error_code error;
  const OutputTarget resolved{ferrule::resolved(folder), only_file};
  for (const fs::path& input : input_folders) {
    if (would_replace(resolved, input)) {
      throw InputError("writing {} would replace the input in {}; choose another --output", path().string(),
                       input.string());
    }
  }
  const fs::file_status status = fs::status(resolved.path(), error);
  if (!fs::exists(status)) return;
  if (only_file.empty() ? !fs::is_directory(status) : !fs::is_regular_file(status)) {
    throw InputError("{} is in the way, since it is no {}; choose another --output", path().string(),
                     only_file.empty() ? "folder" : "regular file");
  }
  const bool in_use = !only_file.empty() || std::ranges::any_of(entries_of(resolved.folder), [](const fs::path& entry) {
    return !entry.filename().string().ends_with(kStagingSuffix);
  });
  if (in_use && !overwrite) {
    throw InputError("{} {}; add --overwrite, or choose another --output", path().string(),
                     only_file.empty() ? "is not empty" : "exists");
  }
}

StagedOutput::StagedOutput(OutputTarget target, std::span<const PlannedFile> files) : target_(std::move(target)) {
  try {
    claim_staging_folder();
    uint64_t needed = 0;
    for (const PlannedFile& file : files) needed += std::min(file.size, UINT64_MAX - needed);
    if (const uint64_t available = fs::space(staging_).available; needed > available) {
      throw MemoryError(format_text("{} needs {} of disk space, and {} are free; make room, choose another --output, "
                                    "or make it smaller with --quantize",
                                    target_.path().string(), format_bytes(needed), format_bytes(available)),
                        needed, available);
    }
    for (const PlannedFile& file : files) {
      const fs::path path = staging_ / names_.emplace_back(file.name);
      fs::create_directories(path.parent_path());
      os::File(path, os::File::Mode::Replace).write(file.start);
      std::error_code error;
      fs::resize_file(path, file.size, error);
      if (error) throw Error("cannot write {}: {}", (target_.folder / file.name).string(), error.message());
    }
  } catch (...) {
    clean_up();
    throw;
  }
}

// It lies inside the output folder, which may be the only place that is writable or on that disk.
void StagedOutput::claim_staging_folder() {
  const fs::path folder = fs::weakly_canonical(fs::absolute(target_.folder));
  for (fs::path missing = folder; !fs::exists(missing); missing = missing.parent_path())
    made_folders_.push_back(missing);
  staging_ = folder / format_text("{}{}{}", target_.only_file.empty() ? "" : ".", target_.only_file, kStagingSuffix);
  std::error_code error;
  fs::create_directories(staging_, error);
  if (error) {
    throw InputError("cannot write to {}: {}; choose another --output", target_.folder.string(), error.message());
  }
  os::File lock(staging_ / kLockFile, os::File::Mode::Append);
  if (!lock.try_lock()) throw InputError("another process is writing {}; wait for it", target_.path().string());
  lock_.emplace(std::move(lock));
  for (const fs::path& left_by_a_killed_run : entries_of(staging_)) {
    if (left_by_a_killed_run.filename() != kLockFile) fs::remove_all(left_by_a_killed_run);
  }
}

void StagedOutput::write_at(FilePlace place, std::span<const std::byte> bytes) const {
  // A stream for each piece needs neither a lock nor a descriptor for every shard.
  const std::string& name = names_.at(place.file);
  std::FILE* stream = std::fopen((staging_ / name).c_str(), "r+b");
  const bool written = stream != nullptr && std::setvbuf(stream, nullptr, _IONBF, 0) == 0 &&
                       std::fseek(stream, static_cast<long>(place.offset), SEEK_SET) == 0 &&
                       std::fwrite(bytes.data(), 1, bytes.size(), stream) == bytes.size();
  const int reason = written ? 0 : errno;
  const bool closed = stream == nullptr || std::fclose(stream) == 0;
  if (written && closed) return;
  const std::string message = std::generic_category().message(written ? errno : reason);
  throw Error("cannot write {}: {}", (target_.folder / name).string(), message);
}

void StagedOutput::commit() {
  for (const std::string& name : names_) os::File(staging_ / name, os::File::Mode::Append).sync();
  if (os::stop_requested()) throw Interrupted("stopped; {} was not written", target_.path().string());
  target_.check({});  // something else may have been put there meanwhile
  const fs::path folder = staging_.parent_path();
  if (target_.only_file.empty()) remove_model_files(folder);
  for (const std::string& name : names_) {
    if (&name == &names_.back()) os::sync_folder(folder);
    fs::create_directories((folder / name).parent_path());
    fs::rename(staging_ / name, folder / name);
  }
  os::sync_folder(folder);
}

void StagedOutput::clean_up() noexcept {
  std::error_code ignored;
  if (lock_) fs::remove_all(staging_, ignored);
  for (const fs::path& folder : made_folders_) fs::remove(folder, ignored);  // only if it is empty
}

}  // namespace ferrule
