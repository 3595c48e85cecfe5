#pragma once

#include <string>

#include "core/log.h"
#include "data/dataset.h"

namespace ferrule::data {

// Acts on --skip-bad-records for a job that has not set on_bad_record itself: `options` then counts them here.
class SkippedRecords {
 public:
  explicit SkippedRecords(DataOptions& options) {
    if (!options.skip_bad_records || options.on_bad_record) return;
    options.on_bad_record = [this](const std::string& error) {
      if (++count_ <= kMostShown) notice("Skipped {}", error);
    };
  }
  SkippedRecords(const SkippedRecords&) = delete;
  SkippedRecords& operator=(const SkippedRecords&) = delete;

  size_t count() const { return count_; }
  static void report(const std::string& name, size_t count) {
    if (count > 0) notice("{}: {} bad record{} skipped", name, count, count > 1 ? "s were" : " was");
  }

 private:
  static constexpr size_t kMostShown = 5;

  size_t count_ = 0;
};

}  // namespace ferrule::data
