#include "data/record_file.h"

#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "data/formats.h"
#include "data/formats/arrow.h"
#include "data/formats/json_records.h"
#include "data/formats/parquet.h"
#include "data/formats/plain_text.h"
#include "data/formats/table.h"
#include "data/formats/workbook.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;
// The members of an archive or workbook that are wanted, with their indices among the source's files. The empty name
// stands for a whole file.
using Members = std::map<std::string, size_t>;

class SourceReader {
 public:
  SourceReader(const DataSource& source, const RecordSink& sink) : source_(source), sink_(sink) {}

  void read(const fs::path& file, const Members& members) const {
    if (fs::is_directory(file))
      throw InputError("{} is a folder of token shards, which only pretrain can join with other data", file.string());
    if (format_of(file) == Format::Workbook && without_compression(file) == file)
      return read_workbook(file, members, sink_);
    if (!members.contains("")) return read_archive(file, members);
    const size_t index = members.at("");
    if (format_of(file) == Format::Parquet && without_compression(file) == file)
      return read_parquet(file, sink_of(index));
    read_stream(index, [&] { return open_decompressed(file); });
  }

 private:
  RecordSink sink_of(size_t file) const {
    return {sink_.options, sink_.columns, [this, file](RawRecord record) {
              record.file = file;
              sink_.take(std::move(record));
            }};
  }

  // In the archive's own order, which takes one pass.
  void read_archive(const fs::path& file, Members wanted) const {
    Archive archive(file);
    while (const auto name = archive.next_file()) {
      const auto member = wanted.extract(*name);
      if (member)
        read_stream(member.mapped(), [&] { return decompressed((file / *name).string(), archive.contents()); });
    }
    if (!wanted.empty()) throw InputError("{} holds no {}", file.string(), wanted.begin()->first);
  }

  void read_stream(size_t index, const std::function<ReadBytes()>& open) const {
    const fs::path& path = source_.files[index];
    check_readable(path);
    const RecordSink sink = sink_of(index);
    const std::optional<TextUnit> unit = sink.options.text_unit;
    Format format = format_of(path);
    if (format == Format::Arrow) return read_arrow(path.string(), open(), sink);
    if (format == Format::Parquet || format == Format::Workbook || format == Format::Archive)
      throw InputError("{} is packed twice, since its format is packed itself; unpack it first", path.string());

    TextReader reader(path.string(), open(), sink.options.encoding);
    if (!unit && folded(without_compression(path).extension().string()) == ".txt") {
      format = format_of_text(reader, sink.columns);
    } else if (format == Format::Json || format == Format::Unknown) {
      format = format_of_records(reader, sink.columns);
    }
    if (format == Format::Text)
      return read_prose(reader, unit.value_or(source_.is_corpus ? TextUnit::Document : TextUnit::Line), sink);
    format == Format::Table ? read_table(reader, sink) : read_json(reader, sink);
  }

  const DataSource& source_;
  const RecordSink& sink_;
};

}  // namespace

void for_each_record(const DataSource& source, const DataOptions& options, const TakeRecord& take, Spelling spelling) {
  for (size_t index = 0; index < source.held.size(); ++index) take({source.held[index], index + 1});
  const RecordSink sink{options, Columns(options, spelling), take};
  const SourceReader reader(source, sink);
  for (size_t index = 0; index < source.files.size();) {
    const fs::path file = container_of(source.files[index]);
    Members members;
    for (; index < source.files.size() && container_of(source.files[index]) == file; ++index) {
      const fs::path& path = source.files[index];
      // One that comes again was given twice, and is read twice.
      if (!members.emplace(path == file ? "" : path.lexically_relative(file).string(), index).second) break;
    }
    reader.read(file, members);
  }
}

std::string place_of(const fs::path& file, size_t line) {
  const Format format = format_of(file);
  const bool has_rows = format == Format::Parquet || format == Format::Arrow || format == Format::Workbook;
  return format_text("{} {} {}", file.string(), has_rows ? "row" : "line", line);
}

std::string place_of(const DataSource& source, size_t file, size_t line) {
  return source.files.empty() ? format_text("record {} of {}", line, source.name) : place_of(source.files[file], line);
}

Json parse_record(std::string_view json, const std::string& origin) {
  if (json.size() > kMaxRecordBytes) {
    throw InputError("{}: the record is larger than {}; split it", origin, format_bytes(kMaxRecordBytes));
  }
  try {
    check_utf8(json);
  } catch (const InputError& error) {
    throw InputError("{}: {}", origin, error.what());
  }
  try {
    const std::string finite = with_finite_numbers(json);
    return parse_json(finite.empty() ? json : finite, origin);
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
