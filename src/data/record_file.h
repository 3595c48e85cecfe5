#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "core/json.h"
#include "data/columns.h"
#include "data/dataset.h"

namespace ferrule::data {

constexpr size_t kMaxRecordBytes = size_t{64} << 20;

// One record's JSON, not yet parsed, whatever its file's format.
struct RawRecord {
  std::string json;
  size_t line = 0;  // or row, or place in a list; from 1
  size_t file = 0;
};

using TakeRecord = std::function<void(RawRecord)>;

// Streams the records in their order. A bad row of a table goes to options.on_bad_record, if that is set. Throws
// InputError that names the file and line where one record cannot be told from the next, and MemoryError for one that
// would not fit in options.memory_bytes.
void for_each_record(const DataSource& source, const DataOptions& options, const TakeRecord& take,
                     Spelling spelling = Spelling::Standard);

// As in "train.csv line 3" and "train.parquet row 3".
std::string place_of(const std::filesystem::path& file, size_t line);
std::string place_of(const DataSource& source, size_t file, size_t line);

// NaN and infinities become null. `origin` starts any InputError.
Json parse_record(std::string_view json, const std::string& origin);
// Parses the record for `read`. Any InputError starts with the record's place, and one from `read` ends with `advice`.
void read_record(const DataSource& source, const RawRecord& raw, const std::function<void(const Json&)>& read,
                 std::string_view advice = "");

}  // namespace ferrule::data
