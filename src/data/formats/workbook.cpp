#include "data/formats/workbook.h"

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "data/formats/header.h"
#include "data/formats/xlsx.h"

namespace ferrule::data {
namespace {

// The first rows of a sheet.
struct Top {
  const Candidate& header() const { return rows[header_index]; }

  const Xlsx::Sheet* sheet;
  std::string name;  // as messages give it
  size_t file;
  std::vector<Candidate> rows;
  std::vector<size_t> numbers;
  size_t header_index = 0;
};

void read_top(const Xlsx& workbook, const RecordSink& sink, Top& top) {
  constexpr size_t kLongestName = 2048;
  workbook.for_each_row(*top.sheet, sink, false, [&](Xlsx::Row row) {
    for (std::string& cell : row.cells) cell = cell.substr(0, kLongestName);
    top.rows.emplace_back(std::move(row.cells), sink.columns);
    top.numbers.push_back(row.number);
    return top.rows.size() < kHeaderRows;
  });
  if (!top.rows.empty()) top.header_index = find_header(top.rows);
}

// A sheet of notes may have one known word, so it takes two, or a column that is a layout by itself.
int likeness(const Top& top, const Columns& columns) {
  const bool has_chats = std::ranges::any_of(top.header().names, [&](const std::string& name) {
    return columns.known_as(name) == "messages" || columns.known_as(name).starts_with("conversation");
  });
  return has_chats ? 2 : static_cast<int>(std::min<int64_t>(top.header().known, 2));
}

void read_sheet(const Xlsx& workbook, const Top& top, const RecordSink& sink) {
  const auto place = [&](size_t number) { return format_text("{} row {}", top.name, number); };
  const size_t header_number = top.numbers[top.header_index];
  const Header header(top.rows, top.header_index, sink.columns, place(header_number));
  workbook.for_each_row(*top.sheet, sink, true, [&](Xlsx::Row row) {
    if (row.number <= header_number) return true;
    if (row.bytes > sink.kept_bytes()) return sink.reject_large(place(row.number), row.bytes), true;
    std::optional<std::string> record;
    try {
      for (const auto& [column, fault] : row.faults) {
        if (column < header.size() && !header.known_as(column).empty())
          throw InputError("'{}' {}", header.known_as(column), fault);
      }
      record = header.record_of(std::move(row.cells));
    } catch (const InputError& error) {
      sink.reject(format_text("{}: {}", place(row.number), error.what()));
    }
    if (record) sink.take({*std::move(record), row.number, top.file});
    return true;
  });
}

}  // namespace

void read_workbook(const std::filesystem::path& path, const std::map<std::string, size_t>& sheets,
                   const RecordSink& sink) {
  Xlsx workbook(path);
  workbook.load(sink);
  std::vector<Top> tops;
  for (const Xlsx::Sheet& sheet : workbook.sheets()) {
    const std::string name = workbook.sheets().size() > 1 ? (path / sheet.name).string() : path.string();
    if (sheet.is_hidden) notice("{} is left out: the sheet is hidden", name);
    const auto wanted = sheets.find(sheets.contains("") ? "" : sheet.name);
    if (sheet.is_hidden || wanted == sheets.end()) continue;
    Top top{&sheet, name, wanted->second};
    read_top(workbook, sink, top);
    if (!top.rows.empty()) tops.push_back(std::move(top));
  }
  int best = 0;
  for (const Top& top : tops) best = std::max(best, likeness(top, sink.columns));
  for (const Top& top : tops) {
    if (likeness(top, sink.columns) == best) {
      read_sheet(workbook, top, sink);
    } else {
      notice("{} is left out: the sheet has no header with a layout's columns", top.name);
    }
  }
}

}  // namespace ferrule::data
