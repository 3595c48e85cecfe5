#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "core/json.h"
#include "data/dataset.h"

namespace ferrule::data {

enum class Format : uint8_t { Json, Table, Parquet, Text, Unreadable, Unknown };

// By the name's extension. A file of unknown format that is asked for by name, such as a pipe, is read as JSON.
Format format_of(const std::filesystem::path& path);
// Throws InputError for an archive or a workbook.
void check_readable(const std::filesystem::path& path);

// One record's JSON, not yet parsed, whatever its file's format.
struct RawRecord {
  std::string json;
  size_t line = 0;  // or row, or place in a list; from 1
  size_t file = 0;
};

using TakeRecord = std::function<void(RawRecord)>;

// Streams the records in their order. Throws InputError that names the file and line where one cannot be told from
// the next.
void for_each_record(const DataSource& source, const DataOptions& options, const TakeRecord& take);

// As in "train.csv line 3" and "train.parquet row 3".
std::string place_of(const std::filesystem::path& file, size_t line);
std::string place_of(const DataSource& source, size_t file, size_t line);

// `origin` starts any InputError.
Json parse_record(std::string_view json, const std::string& origin);
// Parses the record for `read`. Any InputError starts with the record's place, and one from `read` ends with `advice`.
void read_record(const DataSource& source, const RawRecord& raw, const std::function<void(const Json&)>& read,
                 std::string_view advice = "");

}  // namespace ferrule::data
