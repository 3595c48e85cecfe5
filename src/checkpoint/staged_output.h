#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/os.h"

namespace ferrule {

// A file whose layout is known before its bulk is made.
struct PlannedFile {
  std::string name;   // within the output folder
  std::string start;  // its first bytes
  uint64_t size = 0;  // bytes that nobody writes are zero

  static PlannedFile whole(std::string name, std::string contents);
};

struct FilePlace {
  size_t file = 0;  // an index among the planned files
  uint64_t offset = 0;
};

// The tokenizer, template and generation files that a model's folder has, as far as they are wanted, to be copied.
std::vector<PlannedFile> companion_files(const std::filesystem::path& folder,
                                         const std::function<bool(const std::string& name)>& is_wanted);

// Removes the weights, configs, tokenizer and templates of any model or adapter, and leaves all other files.
void remove_model_files(const std::filesystem::path& folder);

struct OutputTarget {
  std::filesystem::path folder;
  std::string only_file;  // if the output is one file, the rest of the folder is none of our business
  bool overwrite = false;

  std::filesystem::path path() const { return only_file.empty() ? folder : folder / only_file; }
  // Throws InputError if the output is in use and not to be overwritten, or is one of the input folders or holds a file
  // that they link to.
  void check(std::span<const std::filesystem::path> input_folders) const;
};

// Writes files into a hidden folder and moves them to their place when all are whole. Without commit() the target
// stays as it was.
class StagedOutput {
 public:
  // Throws MemoryError if the disk lacks the room. The last file is the one that shows the output to be complete.
  StagedOutput(OutputTarget target, std::span<const PlannedFile> files);
  StagedOutput(const StagedOutput&) = delete;
  StagedOutput& operator=(const StagedOutput&) = delete;
  ~StagedOutput() { clean_up(); }

  // Several threads may write at once.
  void write_at(FilePlace place, std::span<const std::byte> bytes) const;
  // Where a planned file lies before commit(), for a writer that wants a path.
  std::filesystem::path staged_path(size_t file) const { return staging_ / names_.at(file); }
  // In a folder, this replaces the files of any model or adapter, and leaves all others.
  void commit();

 private:
  void claim_staging_folder();
  void clean_up() noexcept;

  OutputTarget target_;
  std::filesystem::path staging_;
  std::vector<std::filesystem::path> made_folders_;  // innermost first
  std::optional<os::File> lock_;
  std::vector<std::string> names_;
};

}  // namespace ferrule
