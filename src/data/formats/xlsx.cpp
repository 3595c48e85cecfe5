#include "data/formats/xlsx.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "core/error.h"
#include "core/os.h"
#include "data/formats/cell_text.h"
#include "data/formats/record_sink.h"
#include "data/text_reader.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxColumns = 16'384;  // as in Excel
constexpr size_t kMaxLinks = 65'536;
constexpr size_t kEntryBytes = 64;  // about what a container takes for each

// Ends a parse early.
struct Enough {};

size_t integer_of(std::string_view digits, size_t otherwise) {
  std::from_chars(digits.data(), digits.data() + digits.size(), otherwise);
  return otherwise;
}

// The row, from 1, and the column, from 0, of a name such as "AB12".
std::pair<size_t, size_t> position_of(std::string_view name) {
  size_t column = 0;
  for (; !name.empty() && name.front() >= 'A' && name.front() <= 'Z' && column <= kMaxColumns; name.remove_prefix(1))
    column = 26 * column + (name.front() - 'A' + 1);
  return {integer_of(name, 0), column - 1};
}

// Joins the runs of a string or the value of a cell, without the phonetic hints of Japanese text.
struct TextCollector {
  void open(std::string_view name) {
    in_hint = in_hint || name == "rPh";
    in_text = !in_hint && (name == "t" || name == "v");
  }
  void close(std::string_view name) {
    in_hint = in_hint && name != "rPh";
    in_text = false;
  }

  bool in_hint = false;
  bool in_text = false;
  std::string text;
};

// Counts what is held of a workbook, whose small file may unpack to anything.
class Holding {
 public:
  Holding(std::string what, const RecordSink& sink)
      : what_(std::move(what)),
        options_{.memory_bytes = std::min(sink.options.memory_bytes, os::available_memory())},
        limited_{options_, sink.columns} {}

  // A string that grows takes twice its size.
  void add(size_t bytes) { limited_.require_memory(what_, 2 * (bytes_ += bytes)); }

 private:
  std::string what_;
  DataOptions options_;
  RecordSink limited_;
  size_t bytes_ = 0;
};

}  // namespace

struct Xlsx::StoredCell {
  std::string type;
  size_t style = 0;
  bool has_formula = false;
  bool has_value = false;
  std::string value;
};

Xlsx::Xlsx(fs::path path) : path_(std::move(path)) {
  std::string workbook;
  for (const auto& [id, link] : links_of("")) workbook = link.type == "officeDocument" ? link.part : workbook;
  links_ = links_of(workbook);
  const auto open = [&](std::string_view name, const XmlAttributes& attributes) {
    if (name == "workbookPr" && !attributes["date1904"].empty())
      counts_from_1904_ = attributes["date1904"] == "1" || attributes["date1904"] == "true";
    if (name != "sheet") return;
    const auto link = links_.find(std::string(attributes["id"]));
    if (link == links_.end() || sheets_.size() == kMaxLinks)
      throw InputError("{} is damaged: a sheet is missing", path_.string());
    // Others hold a chart.
    if (link->second.type != "worksheet") return;
    const std::string_view state = attributes["state"];
    sheets_.push_back(
        {std::string(attributes["name"].substr(0, 255)), link->second.part, !state.empty() && state != "visible"});
  };
  parse(workbook, {.open = open});
  if (sheets_.empty()) throw InputError("{} has no sheets", path_.string());
}

void Xlsx::parse(const std::string& part, const XmlHandlers& handlers) const {
  std::optional<Archive> archive;
  try {
    archive.emplace(path_);
  } catch (const InputError& error) {
    if (!fs::is_regular_file(path_)) throw;
    throw InputError("{}. If it has a password or is no .xlsx, save it as a plain Excel workbook", error.what());
  }
  while (const auto name = archive->next_file()) {
    if (folded(*name) == folded(part))
      return parse_xml(format_text("{} ({})", path_.string(), part), archive->contents(), handlers);
  }
  throw InputError("{} is not an Excel workbook, or is damaged: it has no {}", path_.string(), part);
}

std::map<std::string, Xlsx::Link> Xlsx::links_of(const fs::path& part) const {
  std::map<std::string, Link> links;
  const auto open = [&](std::string_view name, const XmlAttributes& attributes) {
    if (name != "Relationship" || links.size() == kMaxLinks) return;
    const std::string_view type = attributes["Type"];
    const fs::path target = part.parent_path() / attributes["Target"].substr(0, 255);
    links[std::string(attributes["Id"].substr(0, 255))] = {std::string(type.substr(type.rfind('/') + 1, 255)),
                                                           target.lexically_normal().relative_path().string()};
  };
  parse((part.parent_path() / "_rels" / part.filename()).string() + ".rels", {.open = open});
  return links;
}

void Xlsx::load(const RecordSink& sink) {
  for (const auto& [id, link] : links_) {
    if (link.type == "sharedStrings") load_strings(link.part, sink);
    if (link.type == "styles") load_formats(link.part, sink);
  }
}

void Xlsx::load_strings(const std::string& part, const RecordSink& sink) {
  Holding holding(path_.string() + ": the text of its cells so far", sink);
  TextCollector collector;
  const auto close = [&](std::string_view name) {
    collector.close(name);
    if (name != "si") return;
    holding.add(kEntryBytes);
    strings_.push_back(unescaped_text(std::exchange(collector.text, "")));
  };
  const auto text = [&](std::string_view piece) {
    if (!collector.in_text) return;
    holding.add(piece.size());
    collector.text += piece;
    if (collector.text.size() > kMaxRecordBytes)
      throw InputError("{}: a cell is larger than {}; split it", path_.string(), format_bytes(kMaxRecordBytes));
  };
  parse(part, {[&](std::string_view name, const XmlAttributes&) { collector.open(name); }, close, text});
}

void Xlsx::load_formats(const std::string& part, const RecordSink& sink) {
  Holding holding(path_.string() + ": its styles so far", sink);
  std::string list;  // others have elements of the same names
  const auto open = [&](std::string_view name, const XmlAttributes& attributes) {
    if (name == "numFmts" || name == "cellXfs") list = name;
    const size_t id = integer_of(attributes["numFmtId"], 0);
    if (!list.empty()) holding.add(kEntryBytes + attributes["formatCode"].size());
    if (list == "numFmts" && name == "numFmt") codes_[id] = attributes["formatCode"];
    if (list == "cellXfs" && name == "xf") formats_.push_back(id);
  };
  const auto close = [&](std::string_view name) {
    if (name == list) list.clear();
  };
  parse(part, {open, close});
}

// The last row of each cell that is merged downwards. They are listed after all rows.
std::map<std::pair<size_t, size_t>, size_t> Xlsx::merged_rows(const Sheet& sheet, const RecordSink& sink) const {
  Holding holding(path_.string() + ": its merged cells so far", sink);
  std::map<std::pair<size_t, size_t>, size_t> last_rows;
  const auto open = [&](std::string_view name, const XmlAttributes& attributes) {
    if (name != "mergeCell") return;
    holding.add(kEntryBytes);
    const std::string_view range = attributes["ref"];
    last_rows[position_of(range)] = position_of(range.substr(range.find(':') + 1)).first;
  };
  parse(sheet.part, {.open = open});
  return last_rows;
}

// Throws InputError that says why it has none.
std::string Xlsx::text_of(StoredCell cell) const {
  if (cell.has_formula && (!cell.has_value || (cell.value.empty() && cell.type != "str")))
    throw InputError("is a formula without a saved value; open the workbook in Excel and save it");
  if (cell.type == "e") throw InputError("is the error {}", cell.value.substr(0, 20));
  if (cell.type == "str" || cell.type == "inlineStr") return unescaped_text(std::move(cell.value));
  if (is_blank(cell.value)) return "";
  if (cell.type == "b") return cell.value == "0" || cell.value == "false" ? "FALSE" : "TRUE";
  if (cell.type == "d") return text::replaced(cell.value.substr(0, cell.value.find("T00:00:00")), "T", " ");
  if (cell.type == "s") {
    const size_t index = integer_of(cell.value, SIZE_MAX);
    if (index >= strings_.size()) throw InputError("is damaged: its text is missing");
    return strings_[index];
  }
  // Unlike strtod, JSON's parser does not depend on the locale.
  const Json number = Json::parse(cell.value, nullptr, false);
  if (!number.is_number()) return std::move(cell.value);
  const size_t format = cell.style < formats_.size() ? formats_[cell.style] : 0;
  const auto own = codes_.find(format);
  return number_text(number.get<double>(), own != codes_.end() ? own->second : builtin_format(static_cast<int>(format)),
                     counts_from_1904_);
}

void Xlsx::for_each_row(const Sheet& sheet, const RecordSink& sink, bool fills_merged,
                        const std::function<bool(Row)>& take) const {
  std::map<std::pair<size_t, size_t>, size_t> merged;
  if (fills_merged) merged = merged_rows(sheet, sink);
  std::map<size_t, std::pair<size_t, std::string>> carried;  // by column: a merged cell's last row, and its text
  Row row;
  size_t number = 0;
  size_t column = 0;
  StoredCell cell;
  TextCollector collector;
  const auto put = [&](size_t at, std::string text) {
    row.bytes += text.size();
    if (row.cells.size() <= at) row.cells.resize(at + 1);
    if (row.bytes <= sink.kept_bytes()) row.cells[at] = std::move(text);
  };
  // A row or a cell without a position follows the last.
  const auto open = [&](std::string_view name, const XmlAttributes& attributes) {
    collector.open(name);
    if (name == "row") {
      row = {.number = number = integer_of(attributes["r"], number + 1)};
      column = 0;
    } else if (name == "c") {
      if (!attributes["r"].empty()) column = position_of(attributes["r"]).second;
      if (column >= kMaxColumns) throw InputError("{} is damaged: row {} has too many cells", path_.string(), number);
      cell = {std::string(attributes["t"]), integer_of(attributes["s"], 0)};
      collector.text.clear();
    }
    // Some programs give text in a cell a value as well.
    if (name == "is") collector.text.clear();
    if (name == "v" && !collector.text.empty()) collector.in_text = false;
    cell.has_formula = cell.has_formula || name == "f";
    cell.has_value = cell.has_value || collector.in_text;
  };
  const auto text = [&](std::string_view piece) {
    if (!collector.in_text) return;
    if (collector.text.size() <= sink.kept_bytes()) {
      collector.text += piece;
    } else {
      row.bytes += piece.size();
    }
    if (row.bytes > sink.counted_bytes())
      sink.reject_large(format_text("{} row {}", path_.string(), number), row.bytes);
  };
  const auto close_cell = [&] {
    cell.value = std::exchange(collector.text, "");
    try {
      std::string shown = text_of(std::exchange(cell, {}));
      if (const auto last = merged.find({number, column}); last != merged.end() && row.bytes <= sink.kept_bytes())
        carried[column] = {last->second, shown};
      if (!shown.empty()) put(column, std::move(shown));
    } catch (const InputError& error) {
      row.faults[column] = error.what();
    }
    ++column;
  };
  const auto close = [&](std::string_view name) {
    collector.close(name);
    if (name == "c") close_cell();
    if (name != "row" || (row.cells.empty() && row.faults.empty())) return;
    std::erase_if(carried, [&](const auto& own) { return own.second.first < number; });
    for (const auto& [at, own] : carried) {
      if (at >= row.cells.size() || row.cells[at].empty()) put(at, own.second);
    }
    if (!take(std::exchange(row, {}))) throw Enough{};
  };
  try {
    parse(sheet.part, {open, close, text});
  } catch (const Enough&) {
    return;
  }
}

}  // namespace ferrule::data
