#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "core/json.h"

namespace ferrule {

// A run's metrics.jsonl. It never fails a run: lines that cannot be written wait, and are tried again with the next.
class MetricsLog {
 public:
  // Whether the file is empty or starts with a line of metrics.
  static bool is_log(const std::filesystem::path& file);

  explicit MetricsLog(std::filesystem::path path) : path_(std::move(path)) {}

  const std::filesystem::path& path() const { return path_; }
  // Drops what was logged after a checkpoint, since those steps will run again.
  void keep(uint64_t bytes);
  void add(const Json& line);
  // Makes what can be written durable, and returns its size.
  uint64_t sync();
  bool is_complete() const { return waiting_.empty() && !has_gaps_; }

 private:
  void flush(bool durably);

  std::filesystem::path path_;
  uint64_t bytes_ = 0;  // of whole lines in the file
  std::string waiting_;
  bool has_gaps_ = false;
  bool has_failed_ = false;
};

}  // namespace ferrule
