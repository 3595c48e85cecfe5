#pragma once

#include <algorithm>
#include <string>

#include "data/columns.h"
#include "data/record_file.h"

namespace ferrule::data {

// What the reader of each format is given: where its records go, good and bad, and how large one may be.
struct RecordSink {
  // Parsing and encoding a record takes about so many times its bytes.
  static constexpr size_t kWorkingCopies = 6;

  // Hands on the error of a record that can be left out, or throws it as an InputError.
  void reject(const std::string& message) const;

  // A reader holds no more of a record than this, and only counts the rest.
  size_t kept_bytes() const { return std::min(kMaxRecordBytes, options.memory_bytes / kWorkingCopies); }
  // And gives up counting here.
  size_t counted_bytes() const { return options.skip_bad_records ? SIZE_MAX : kMaxRecordBytes; }
  // For a record of more than kept_bytes(). It returns only if --skip-bad-records leaves the record out, and throws
  // MemoryError if more memory would do.
  void reject_large(const std::string& place, size_t bytes) const;
  // Throws MemoryError with the figures if `what` takes more than reading may.
  void require_memory(const std::string& what, size_t bytes) const;

  const DataOptions& options;
  Columns columns;
  TakeRecord take;
};

}  // namespace ferrule::data
