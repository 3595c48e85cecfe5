#include "data/record_file.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "data/columns.h"
#include "data/parquet.h"
#include "data/table.h"
#include "data/text_reader.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;

int skip_space(TextReader& reader) {
  while (reader.peek() == ' ' || reader.peek() == '\t' || reader.peek() == '\n') reader.get();
  return reader.peek();
}

// Up to the comma or bracket after it. The JSON parser judges the element itself.
std::string read_element(TextReader& reader) {
  const size_t line = reader.line();
  std::string element;
  size_t depth = 0;
  bool in_string = false;
  bool escaped = false;
  while (in_string || depth > 0 || (reader.peek() != ',' && reader.peek() != ']')) {
    const int byte = reader.get();
    if (byte == TextReader::kEnd) throw InputError("{}: not valid JSON: the array is never closed", reader.place(line));
    element += static_cast<char>(byte);
    reader.check_size(element.size(), line);
    if (in_string) {
      in_string = escaped || byte != '"';
      escaped = !escaped && byte == '\\';
    } else if (byte == '{' || byte == '[') {
      ++depth;
    } else if ((byte == '}' || byte == ']') && depth > 0) {
      --depth;
    } else {
      in_string = byte == '"';
    }
  }
  return element;
}

void read_array(TextReader& reader, const TakeRecord& take) {
  while (reader.get() != ']') {
    if (skip_space(reader) == ']') continue;
    const size_t line = reader.line();
    take({read_element(reader), line});
  }
  if (skip_space(reader) != TextReader::kEnd) {
    throw InputError("{}: text follows the JSON array; give one array, or one object a line",
                     reader.place(reader.line()));
  }
}

void read_json(TextReader& reader, const TakeRecord& take) {
  if (skip_space(reader) == '[') return read_array(reader, take);
  while (auto line = reader.next_line()) {
    if (line->ends_with('\n')) line->pop_back();
    if (!is_blank(*line)) take({*std::move(line), reader.line() - 1});
  }
}

void read_text(TextReader& reader, TextUnit unit, const TakeRecord& take) {
  constexpr size_t kPieceBytes = size_t{1} << 20;
  std::string held;
  size_t first = 1;
  const auto hand_on = [&] {
    if (unit != TextUnit::Document && held.ends_with('\n')) held.pop_back();
    if (!is_blank(held)) take({json_text({{"text", held}}), first});
    held.clear();
    first = reader.line();
  };
  while (const auto line = reader.next_line()) {
    const bool ends_paragraph = unit == TextUnit::Paragraph && is_blank(*line);
    if (!ends_paragraph) held += *line;
    if (ends_paragraph || unit == TextUnit::Line || held.size() >= kPieceBytes) hand_on();
  }
  hand_on();
}

void read_file_records(const fs::path& path, const DataOptions& options, const TakeRecord& take) {
  check_readable(path);
  const Format format = format_of(path);
  if (format == Format::Parquet) return read_parquet(path, options, take);
  TextReader reader(path);
  if (format == Format::Table) return read_table(reader, options, take);
  format == Format::Text ? read_text(reader, options.text_unit.value_or(TextUnit::Line), take)
                         : read_json(reader, take);
}

}  // namespace

Format format_of(const fs::path& path) {
  using enum Format;
  static const std::map<std::string, Format> formats = {
      {".jsonl", Json},      {".ndjson", Json},     {".json", Json},      {".csv", Table},      {".tsv", Table},
      {".parquet", Parquet}, {".txt", Text},        {".md", Text},        {".gz", Unreadable},  {".zst", Unreadable},
      {".zip", Unreadable},  {".xz", Unreadable},   {".bz2", Unreadable}, {".xls", Unreadable}, {".xlsx", Unreadable},
      {".ods", Unreadable},  {".arrow", Unreadable}};
  const auto found = formats.find(folded(path.extension().string()));
  return found != formats.end() ? found->second : Unknown;
}

void check_readable(const fs::path& path) {
  if (format_of(path) != Format::Unreadable) return;
  throw InputError("{}: {} files are not supported; unpack it, or save it as CSV in UTF-8, JSON Lines or Parquet",
                   path.string(), path.extension().string());
}

void for_each_record(const DataSource& source, const DataOptions& options, const TakeRecord& take) {
  for (size_t index = 0; index < source.held.size(); ++index) take({source.held[index], index + 1});
  for (size_t index = 0; index < source.files.size(); ++index) {
    read_file_records(source.files[index], options, [&](RawRecord record) {
      record.file = index;
      take(std::move(record));
    });
  }
}

std::string place_of(const fs::path& file, size_t line) {
  return format_text("{} {} {}", file.string(), format_of(file) == Format::Parquet ? "row" : "line", line);
}

std::string place_of(const DataSource& source, size_t file, size_t line) {
  return source.files.empty() ? format_text("record {} of {}", line, source.name) : place_of(source.files[file], line);
}

Json parse_record(std::string_view json, const std::string& origin) {
  if (json.size() > kMaxRecordBytes) {
    throw InputError("{}: the record is larger than {}; split it", origin, format_bytes(kMaxRecordBytes));
  }
  if (text::valid_utf8_length(json) < json.size()) throw InputError("{}: not UTF-8; save the file as UTF-8", origin);
  if (json == "{") {
    throw InputError("{}: a record spans several lines; give one object a line, or one JSON array", origin);
  }
  try {
    return parse_json(json, origin);
  } catch (const InputError& error) {
    // The parser counts lines from the start of the record, which would contradict the file's.
    const std::string message = text::replaced(error.what(), "error at line 1, ", "error at ");
    throw InputError("{}", text::replaced(message, "error at line ", "error at the record's line "));
  }
}

void read_record(const DataSource& source, const RawRecord& raw, const std::function<void(const Json&)>& read,
                 std::string_view advice) {
  const std::string origin = place_of(source, raw.file, raw.line);
  const Json record = parse_record(raw.json, origin);
  try {
    read(record);
  } catch (const InputError& error) {
    throw InputError("{}: {}{}", origin, error.what(), advice);
  }
}

}  // namespace ferrule::data
