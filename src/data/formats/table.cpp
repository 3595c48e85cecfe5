// DuckDB reads our Parquet, but not these: it gives no row's line, and where short rows are allowed its version 1.5
// drops all that follows an unclosed quote, without an error.
#include "data/formats/table.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "data/formats/header.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

constexpr size_t kMaxColumns = 4096;
constexpr size_t kSurveyedBytes = size_t{1} << 20;
constexpr char kNoSeparator = '\n';
constexpr size_t kNotFound = std::string::npos;

struct Dialect {
  char separator = kNoSeparator;
  bool padded = false;    // the spaces after a separator belong to it
  bool markdown = false;  // rows lie between bars, with spaces around each cell, and no quotes
};

Cells split_markdown(std::string_view text) {
  Cells cells(1);
  for (size_t at = 0; at < text.size() && cells.size() <= kMaxColumns; ++at) {
    if (text[at] == '|') {
      cells.emplace_back();
    } else {
      cells.back() += text[text.substr(at).starts_with("\\|") ? ++at : at];
    }
  }
  if (cells.size() > kMaxColumns) throw InputError("the row has more than {} cells", kMaxColumns);
  for (std::string& cell : cells) cell = trimmed(cell);
  return cells;
}

// `extend` adds the next line to `text` while a quoted cell is open, or returns false.
Cells split_row(std::string& text, Dialect dialect, const std::function<bool()>& extend) {
  if (dialect.markdown) return split_markdown(text);
  const std::string ends = {dialect.separator, '\n'};
  Cells cells;
  for (size_t at = 0; cells.size() < kMaxColumns; ++at) {
    std::string& cell = cells.emplace_back();
    const size_t start = std::min(text.find_first_not_of(' ', at), text.size());
    if (text[start] == '"') {
      for (at = start + 1;; ++at) {
        if (at == text.size() && !extend()) throw InputError("a quote is never closed");
        const bool is_quote = text[at] == '"';
        if (is_quote) ++at;
        if (is_quote && text[at] != '"') break;
        cell += text[at];
      }
      at = std::min(text.find_first_not_of(' ', at), text.size());
      if (at < text.size() && ends.find(text[at]) == kNotFound)
        throw InputError("text follows a closing quote; quote the whole cell, and double the quotes within it");
    } else {
      const size_t first = dialect.padded && cells.size() > 1 ? start : at;
      at = std::min(text.find_first_of(ends, first), text.size());
      cell = text.substr(first, at - first);
    }
    if (at == text.size() || text[at] == '\n') return cells;
  }
  throw InputError("the row has more than {} cells", kMaxColumns);
}

// The first lines of a table, each split by the separator that finds the most columns in it.
struct Top {
  Top(std::string_view start, const Columns& columns) {
    TextReader lines(start);
    for (std::string line; rows.size() < kHeaderRows && lines.read_line(line, SIZE_MAX, SIZE_MAX) > 0; line.clear()) {
      fenced = fenced || (rows.empty() && line.starts_with("```"));
      add(line, columns);
    }
    if (!rows.empty()) header = find_header(rows);
  }

  void add(std::string& line, const Columns& columns) {
    Candidate& best = rows.emplace_back(Cells(), columns);
    Dialect& dialect = dialects.emplace_back();
    for (const char separator : {kNoSeparator, ',', ';', '\t', '|'}) {
      const bool markdown = separator == '|' && line.starts_with('|') && trimmed(line).ends_with('|');
      Cells names;
      try {
        names = split_row(line, {.separator = separator, .markdown = markdown}, [] { return false; });
      } catch (const InputError&) {
        continue;
      }
      Candidate own(std::move(names), columns);
      if (std::tuple(own.known, own.names.size()) <= std::tuple(best.known, best.names.size())) continue;
      const auto indented = std::ranges::count_if(own.names, [](const auto& name) { return name.starts_with(' '); });
      dialect = {separator, indented == std::ssize(own.names) - 1 && !own.names[0].starts_with(' '), markdown};
      best = std::move(own);
    }
  }

  // The line below a Markdown header, and the end of a code fence around the table.
  bool is_decoration(std::string_view line) const {
    if (fenced && text::without_trailing_blank(line) == "```") return true;
    return dialects[header].separator == '|' && line.find("--") != kNotFound &&
           line.find_first_not_of("|-: \n") == kNotFound;
  }

  std::vector<Candidate> rows;
  std::vector<Dialect> dialects;
  size_t header = 0;
  bool fenced = false;
};

void skip_lines(TextReader& reader, size_t count) {
  for (std::string none; count > 0; --count) reader.read_line(none, 0, kMaxRecordBytes);
}

// Of the first rows below the header: how many there are, and how many have as many cells as it has.
std::pair<int, int> count_regular_rows(std::string_view start, const Top& top) {
  constexpr int kSurveyedRows = 200;
  TextReader reader(start);
  skip_lines(reader, top.header + 1);
  std::string text;
  const auto extend = [&] { return reader.read_line(text, SIZE_MAX, SIZE_MAX) > 0; };
  int rows = 0;
  int regular = 0;
  for (; rows < kSurveyedRows && extend(); text.clear()) {
    if (is_blank(text) || top.is_decoration(text)) continue;
    ++rows;
    try {
      regular += split_row(text, top.dialects[top.header], extend).size() == top.rows[top.header].names.size() ? 1 : 0;
    } catch (const InputError&) {
      continue;
    }
  }
  return {rows, regular};
}

}  // namespace

void read_table(TextReader& reader, const RecordSink& sink) {
  const Top top(reader.ahead(kSurveyedBytes).substr(0, kSurveyedBytes), sink.columns);
  if (top.rows.empty()) return;
  const Dialect dialect = top.dialects[top.header];
  try {
    for (const std::string& name : top.rows[top.header].names) check_utf8(name);
    if (top.rows[top.header].names.empty()) throw InputError("the header cannot be read; check its quotes");
  } catch (const InputError& error) {
    throw InputError("{}: {}", reader.place(top.header + 1), error.what());
  }
  const Header header(top.rows, top.header, sink.columns, reader.place(top.header + 1));
  skip_lines(reader, top.header + 1);

  while (reader.peek() != TextReader::kEnd) {
    const size_t line = reader.line();
    std::string text;
    size_t bytes = 0;
    int lines = 0;
    const auto extend = [&] {
      const size_t more = reader.read_line(text, sink.kept_bytes(), sink.counted_bytes());
      bytes += more;
      lines += more > 0 ? 1 : 0;
      return more > 0 && bytes <= sink.kept_bytes();
    };
    if (!extend() && text.find('"') == kNotFound) {
      sink.reject_large(reader.place(line), bytes);
      continue;
    }
    if (top.is_decoration(text)) continue;
    std::optional<std::string> record;
    bool has_end = false;
    try {
      Cells cells = split_row(text, dialect, extend);
      has_end = bytes <= sink.kept_bytes();
      if (!has_end) throw InputError("the row is too long");
      check_utf8(std::exchange(text, ""));
      while (cells.size() > header.size() && is_blank(cells.back())) cells.pop_back();
      if (cells.size() > header.size()) {
        throw InputError("the row has {} cells, and the header {}; quote a cell that holds a '{}'", cells.size(),
                         header.size(), dialect.separator);
      }
      record = header.record_of(std::move(cells));
    } catch (const InputError& error) {
      if (bytes > sink.kept_bytes()) sink.reject_large(reader.place(line), bytes);
      const std::string message = format_text("{}: {}", reader.place(line), error.what());
      // A stray quote may have swallowed good rows, and where the next one starts is not known.
      if (!has_end && (lines > 1 || bytes > sink.kept_bytes())) throw InputError("{}", message);
      sink.reject(message);
    }
    if (record) sink.take({*std::move(record), line});
  }
}

Likeness resembles_table(std::string_view start, const Columns& columns) {
  constexpr int64_t kTitleLines = 5;
  constexpr size_t kLongestName = 40;
  const Top top(start, columns);
  if (top.rows.empty()) return Likeness::No;
  const Candidate& header = top.rows[top.header];
  const Dialect dialect = top.dialects[top.header];
  const auto titles =
      std::ranges::count_if(std::span(top.rows).first(top.header), [](const Candidate& row) { return row.filled > 0; });
  if (header.filled < 2) {
    const bool names_column =
        header.filled == 1 && titles == 0 && (header.names[0] == "text" || header.names[0] == "messages");
    return names_column ? Likeness::Yes : Likeness::No;
  }
  // A sentence has spaces after its commas.
  const bool is_sentence =
      dialect.separator != '\t' && !dialect.markdown && std::ranges::any_of(header.names, [](const auto& name) {
        return name.starts_with(' ') || name.size() > kLongestName;
      });
  if (header.known > 1 && titles == 0 && !is_sentence && !dialect.markdown) return Likeness::Yes;
  const auto [rows, regular] = count_regular_rows(start, top);
  if (rows == 0 || titles > kTitleLines) return Likeness::No;
  if (header.known > (is_sentence ? 1 : 0) && 2 * regular > rows)
    return 5 * regular >= 4 * rows || !is_sentence ? Likeness::Yes : Likeness::Perhaps;
  const bool is_regular = !is_sentence && 10 * regular >= 9 * rows && (rows > 1 || dialect.separator == '\t');
  return is_regular ? Likeness::Perhaps : Likeness::No;
}

}  // namespace ferrule::data
