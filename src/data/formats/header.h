#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "data/columns.h"

// What delimited text and workbooks share: finding a table's header, and making a record of each row below it.
namespace ferrule::data {

using Cells = std::vector<std::string>;

constexpr size_t kHeaderRows = 30;  // among which it is looked for

// A row that may be the header.
struct Candidate {
  Candidate(Cells cells, const Columns& columns);

  Cells names;
  int64_t known;
  int64_t filled;
};

// The row that names the most known columns. One such word alone may also be a value, so then a row above it with as
// many cells wins, and the layout's error shows its names. There must be a row.
size_t find_header(std::span<const Candidate> rows);

class Header {
 public:
  // Of one of these rows, which is at `place`. It says so if there is text above it.
  Header(std::span<const Candidate> rows, size_t index, const Columns& columns, const std::string& place);

  size_t size() const { return fields_.size(); }
  // Empty unless a layout or a flag may read that column.
  const std::string& known_as(size_t column) const { return known_[column]; }
  // The JSON of a row, whose cells past the header's are left out. Nothing for a blank row, or for the header again, as
  // tables that were joined have it. Throws InputError without a place.
  std::optional<std::string> record_of(Cells cells) const;

 private:
  Cells folded_;
  Cells known_;
  Cells fields_;
  bool empty_is_missing_;
};

}  // namespace ferrule::data
