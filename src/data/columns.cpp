#include "data/columns.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <set>

#include "core/error.h"
#include "data/field_names.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

// Reward programs get a record's fields by name, and tables often bring these for them alone.
constexpr auto kNeverRespelled =
    std::to_array<std::string_view>({"context", "history", "conversation", "query", "preferred_output",
                                     "non_preferred_output", "system_prompt", "functions", "label"});

}  // namespace

std::string trimmed(std::string_view name) {
  constexpr std::string_view kNoBreakSpace = "\xC2\xA0";
  // Files that were joined have byte order marks in the middle.
  std::string plain = text::replaced(text::without_byte_order_mark(name), kNoBreakSpace, " ");
  plain.erase(plain.find_last_not_of(" \t\n") + 1).erase(0, plain.find_first_not_of(" \t\n"));
  return plain;
}

std::string folded(std::string_view name) {
  std::string plain = trimmed(name);
  for (char& letter : plain) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return plain;
}

Columns::Columns(const DataOptions& options, Spelling spelling) : known_(options.text_columns), spelling_(spelling) {
  known_.insert(known_.end(), {options.text_column, options.prompt_column, options.response_column});
  std::erase(known_, "");
  flagged_ = known_.size();
  for (const std::string_view name : kKnownFields) known_.emplace_back(name);
}

std::string_view Columns::known_as(std::string_view name) const {
  constexpr size_t kLongestName = 1024;
  if (name.size() > kLongestName) return {};
  auto found = std::ranges::find(known_, name);
  if (found == known_.end()) found = std::ranges::find(known_, folded(name), folded);
  return found != known_.end() ? *found : std::string_view();
}

void Columns::name_fields(std::vector<std::string>& names, const std::string& origin) const {
  const auto flagged = std::span(known_).first(flagged_);
  std::set<std::string_view> seen;
  std::map<std::string, int> uses;
  for (std::string& name : names) {
    const std::string_view known = known_as(name);
    if (!known.empty() && !seen.insert(known).second)
      throw InputError("{}: two columns are called '{}'; rename one", origin, known);
    if (spelling_ == Spelling::AsWritten) {
      name = trimmed(name);
      if (const int earlier = uses[name]++; earlier > 0 && !name.empty()) name += format_text(".{}", earlier);
    } else if (!known.empty() &&
               (std::ranges::count(kNeverRespelled, known) == 0 || std::ranges::count(flagged, known) > 0)) {
      name = known;
    }
  }
}

}  // namespace ferrule::data
