#include "data/formats/plain_text.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/error.h"
#include "data/formats/table.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

std::string_view start_of(TextReader& reader) {
  constexpr size_t kSurveyedBytes = size_t{1} << 18;
  const std::string_view start = reader.ahead(kSurveyedBytes).substr(0, kSurveyedBytes);
  const size_t last_line_end = start.rfind('\n');
  return start.size() < kSurveyedBytes || last_line_end == kNotFound ? start : start.substr(0, last_line_end + 1);
}

// With an object's first key, perhaps in an array. Python's quotes count, so that they are refused as bad JSON.
bool starts_as_json(std::string_view text) {
  text = text::without_leading_blank(text);
  if (text.starts_with('[')) text = text::without_leading_blank(text.substr(1));
  if (!text.starts_with('{')) return false;
  text = text::without_leading_blank(text.substr(1));
  const size_t end = text.starts_with('"') || text.starts_with('\'') ? text.find(text.front(), 1) : kNotFound;
  return end != kNotFound && text::without_leading_blank(text.substr(end + 1)).starts_with(':');
}

bool resembles_json(std::string_view start) {
  if (start.starts_with("```")) start.remove_prefix(std::min(start.find('\n'), start.size()));
  if (starts_as_json(start)) return true;
  // A title or a broken record may come first.
  int balance = 0;
  TextReader lines(start);
  for (std::string line; lines.read_line(line, SIZE_MAX, SIZE_MAX) > 0; line.clear())
    balance += is_blank(line) ? 0 : starts_as_json(line) ? 1 : -1;
  return balance > 0;
}

bool has_known_key(std::string_view json, const Columns& columns) {
  for (size_t end = json.find('"'), before = kNotFound; end != kNotFound;
       before = std::exchange(end, json.find('"', end + 1))) {
    const bool is_key = before != kNotFound && text::without_leading_blank(json.substr(end + 1)).starts_with(':');
    if (is_key && !columns.known_as(json.substr(before + 1, end - before - 1)).empty()) return true;
  }
  return false;
}

}  // namespace

void read_prose(TextReader& reader, TextUnit unit, const RecordSink& sink) {
  constexpr size_t kPieceBytes = size_t{1} << 20;
  std::string held;
  size_t first = 1;
  const auto hand_on = [&] {
    if (unit != TextUnit::Document && held.ends_with('\n')) held.pop_back();
    if (!is_blank(held)) {
      Json record = Json::object();
      record["text"] = std::move(held);
      std::string json = json_text(record);
      record.clear();
      sink.take({std::move(json), first});
    }
    held.clear();
    first = reader.line();
  };
  while (reader.peek() != TextReader::kEnd) {
    const size_t line = reader.line();
    const size_t before = held.size();
    const size_t bytes = reader.read_line(held, sink.kept_bytes(), sink.counted_bytes());
    bool is_bad = before + bytes > sink.kept_bytes();
    if (is_bad) sink.reject_large(reader.place(line), before + bytes);
    try {
      if (!is_bad) check_utf8(std::string_view(held).substr(before));
    } catch (const InputError& error) {
      is_bad = true;
      sink.reject(format_text("{}: {}", reader.place(line), error.what()));
    }
    const bool ends_record = is_bad || (unit == TextUnit::Paragraph && is_blank(std::string_view(held).substr(before)));
    if (ends_record) held.resize(before);
    if (ends_record || unit == TextUnit::Line || held.size() >= kPieceBytes) hand_on();
  }
  hand_on();
}

Format format_of_text(TextReader& reader, const Columns& columns) {
  const std::string_view start = start_of(reader);
  const bool is_json = resembles_json(start);
  if (is_json && has_known_key(start, columns)) return Format::Json;
  const Likeness table = is_json ? Likeness::Perhaps : resembles_table(start, columns);
  if (table != Likeness::Perhaps) return table == Likeness::Yes ? Format::Table : Format::Text;
  throw InputError(
      "{} is ambiguous: it looks like {}, but has no layout's fields. Name its columns with --text-column or with "
      "--prompt-column and --response-column, or say with --sample-by that it is prose",
      reader.name(), is_json ? "JSON" : "a table");
}

Format format_of_records(TextReader& reader, const Columns& columns) {
  const std::string_view start = text::without_leading_blank(start_of(reader));
  if (start.starts_with('{') || start.starts_with('[') || resembles_json(start)) return Format::Json;
  return resembles_table(start, columns) == Likeness::Yes ? Format::Table : Format::Json;
}

}  // namespace ferrule::data
