#include "data/survey.h"

#include "core/log.h"
#include "text/chat/fields.h"

namespace ferrule::data {
namespace {

constexpr size_t kMostNames = 24;

void count(std::map<std::string, size_t>& counts, const std::string& name) {
  ++counts[counts.size() < kMostNames || counts.contains(name) ? name : "others"];
}

std::string listed(const std::map<std::string, size_t>& counts, size_t records) {
  std::string list;
  for (const auto& [name, count] : counts)
    list += format_text("{}{}{}", list.empty() ? "" : ", ", name, count == records ? "" : format_text(" ({})", count));
  return list;
}

}  // namespace

void Survey::add(const std::string& layout, const std::vector<std::string>& left_out, bool labelled_bad) {
  ++records_;
  labelled_bad_ += labelled_bad ? 1 : 0;
  count(layouts_, layout);
  for (const std::string& field : left_out) count(left_out_, text::quoted(field));
}

void Survey::report(const std::string& name) const {
  if (records_ == 0) return;
  notice("{}: read in the layout {}{}", name, listed(layouts_, records_),
         left_out_.empty() ? "" : "; fields left out: " + listed(left_out_, records_));
  if (labelled_bad_ > 0) notice("{}: {} records were left out, whose label marks a bad answer", name, labelled_bad_);
}

}  // namespace ferrule::data
