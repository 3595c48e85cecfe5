#include "data/formats/header.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/json.h"
#include "core/log.h"
#include "data/text_reader.h"

namespace ferrule::data {
namespace {

// A table has no lists, so those of a chat are JSON in a cell.
bool holds_json(const std::string& column, const std::string& cell) {
  if (column == "messages" || column == "conversations" || column == "chat_template_kwargs") return true;
  if (column != "prompt" && column != "chosen" && column != "rejected" && column != "completion") return false;
  std::string start = cell.substr(0, 64);
  std::erase_if(start, [](char letter) { return std::string_view(" \t\n\"'").find(letter) != std::string_view::npos; });
  return start.starts_with("[{role:") || start.starts_with("[{content:") || start.starts_with("[{from:");
}

}  // namespace

Candidate::Candidate(Cells cells, const Columns& columns)
    : names(std::move(cells)),
      known(std::ranges::count_if(names, [&](const auto& name) { return !columns.known_as(name).empty(); })),
      filled(std::ranges::count_if(names, [](const auto& name) { return !is_blank(name); })) {}

size_t find_header(std::span<const Candidate> rows) {
  const auto best = std::ranges::max_element(rows, {}, &Candidate::known);
  if (best->known > 1 || (best->known == 1 && best->filled == 1)) return best - rows.begin();
  const int64_t cells = (best->known == 1 ? best : std::ranges::max_element(rows, {}, &Candidate::filled))->filled;
  return std::ranges::find_if(rows, [&](const Candidate& row) { return row.filled >= cells; }) - rows.begin();
}

Header::Header(std::span<const Candidate> rows, size_t index, const Columns& columns, const std::string& place)
    : fields_(rows[index].names) {
  for (const std::string& name : fields_) {
    folded_.push_back(folded(name));
    known_.emplace_back(columns.known_as(name));
  }
  // So a question without its answer is an error. An empty text, with or without a label, is only dropped.
  empty_is_missing_ = rows[index].known - std::ranges::count(known_, "label") > 1;
  columns.name_fields(fields_, place);
  if (std::ranges::any_of(rows.first(index), [](const Candidate& row) { return row.filled > 0; }))
    notice("{} is the header; what is above it is left out", place);
}

std::optional<std::string> Header::record_of(Cells cells) const {
  cells.resize(size());
  const auto folded_start = [](std::string_view cell) { return folded(cell.substr(0, 256)); };
  if (std::ranges::equal(cells, folded_, {}, folded_start)) return std::nullopt;
  bool has_text = false;
  Json record = Json::object();
  for (size_t i = 0; i < size(); ++i) {
    if (is_blank(fields_[i])) continue;
    has_text = has_text || !is_blank(cells[i]);
    Json& value = record[fields_[i]];
    if (is_blank(cells[i]) && holds_json(known_[i], cells[i])) continue;
    if (cells[i].empty() && empty_is_missing_) continue;
    value = holds_json(known_[i], cells[i]) ? parse_json(cells[i], "'" + known_[i] + "'") : Json(std::move(cells[i]));
  }
  return has_text ? std::optional(json_text(record)) : std::nullopt;
}

}  // namespace ferrule::data
