#include "settings/values.h"

#include <array>
#include <cmath>
#include <ranges>
#include <string_view>

#include "core/error.h"
#include "core/parse_float.h"

namespace ferrule::settings {

void Range::check(double number) const {
  if (!std::isfinite(number)) throw InputError("it must be a number");
  if (number < lowest || (above_lowest && number == lowest))
    throw InputError("it must be {} {}", above_lowest ? "above" : "at least", lowest);
  if (number > highest || (below_highest && number == highest))
    throw InputError("it must be {} {}", below_highest ? "below" : "at most", highest);
}

double parse_number(const std::string& text, Range range) {
  double number = 0;
  const char* last = text.data() + text.size();
  const auto [end, failure] = parse_float(text.data(), last, number);
  if (failure != std::errc() || end != last) throw InputError("it must be a number");
  range.check(number);
  return number;
}

int64_t parse_integer(const std::string& text, Range range) {
  const double number = parse_number(text, range);
  if (number != std::floor(number)) throw InputError("it must be a whole number");
  return static_cast<int64_t>(number);
}

double parse_duration(const std::string& text) {
  const size_t unit = text.empty() ? std::string::npos : std::string_view("smhd").find(text.back());
  try {
    if (unit == std::string::npos) return parse_number(text, {.above_lowest = true});
    return std::array{1, 60, 3600, 86400}.at(unit) *
           parse_number(text.substr(0, text.size() - 1), {.above_lowest = true});
  } catch (const InputError&) {
    throw InputError("it must be a time such as 90s, 30m, 1.5h or 3d");
  }
}

std::vector<std::string> parse_list(const std::string& text) {
  constexpr const char* kBlanks = " \t\r\n";
  std::vector<std::string> items;
  for (const auto part : std::views::split(text, ',')) {
    const std::string item(part.begin(), part.end());
    if (const size_t first = item.find_first_not_of(kBlanks); first != std::string::npos)
      items.push_back(item.substr(first, item.find_last_not_of(kBlanks) + 1 - first));
  }
  return items;
}

}  // namespace ferrule::settings
