#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/dataset.h"

namespace ferrule::data {

// Without the spaces around it.
std::string trimmed(std::string_view name);
// In lower case, and without the spaces around it.
std::string folded(std::string_view name);

// What the columns of a table are called in its records: the standard name of a known one, or what the file calls it.
enum class Spelling : uint8_t { Standard, AsWritten };

// The columns of a table that a layout or a flag may read, however its header spells them.
class Columns {
 public:
  explicit Columns(const DataOptions& options, Spelling spelling = Spelling::Standard);

  // Empty for any other column.
  std::string_view known_as(std::string_view name) const;
  // Turns a header's names into those of a record's fields. Throws InputError that starts with `origin` if a known one
  // comes twice.
  void name_fields(std::vector<std::string>& names, const std::string& origin) const;

 private:
  std::vector<std::string> known_;
  size_t flagged_;  // so many of those come from flags
  Spelling spelling_;
};

}  // namespace ferrule::data
