#include "data/formats/cell_text.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <map>
#include <optional>
#include <vector>

#include "data/formats/dates.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// One of the parts of a format's code, which are for positive numbers, negative ones and zero.
struct Section {
  bool has(std::string_view any) const { return symbols.find_first_of(any) != kNotFound; }

  std::string before;  // text around the number
  std::string after;
  std::string symbols;  // all the rest, in lower case
  bool is_elapsed = false;
  bool is_irregular = false;  // it has a condition, or text between digits
};

std::vector<Section> sections_of(std::string_view code) {
  std::vector<Section> sections(1);
  for (size_t at = 0; at < code.size(); ++at) {
    Section& own = sections.back();
    std::string& text = own.has("0#?") ? own.after : own.before;
    const auto enclosed = [&](char closer) {
      const size_t first = at + 1;
      at = std::min(code.find(closer, first), code.size());
      return code.substr(first, at - first);
    };
    const auto escaped = [&] {
      const std::string_view character = text::character_at(code, at + 1);
      at += character.size();
      return character;
    };
    const char symbol = static_cast<char>(std::tolower(static_cast<unsigned char>(code[at])));
    if (symbol == ';') {
      sections.emplace_back();
    } else if (symbol == '"') {
      text += enclosed('"');
    } else if (symbol == '\\') {
      text += escaped();
    } else if (symbol == '_' || symbol == '*') {
      escaped();  // padding
    } else if (symbol == '[') {
      const std::string_view inside = enclosed(']');
      if (inside.starts_with('$')) text += inside.substr(1, inside.find('-') - 1);  // a currency, then its country
      own.is_elapsed = own.is_elapsed || inside.find_first_not_of("hHmMsS") == kNotFound;
      own.is_irregular = own.is_irregular || inside.find_first_of("<=>") == 0;
    } else if ((symbol >= 'a' && symbol <= 'z') || std::string_view("0#?.,/@").find(symbol) != kNotFound) {
      own.is_irregular = own.is_irregular || !own.after.empty();
      own.symbols += symbol;
    } else {
      text += symbol;
      if (symbol == '%') own.symbols += symbol;
    }
  }
  return sections;
}

std::string general_text(double value) {
  std::string text = format_text("{:.15G}", value == 0 ? 0.0 : value);
  if (std::abs(value) >= 1e-4 || std::abs(value) < 1e-9) return text;
  text = format_text("{:.{}f}", value, 14 - static_cast<int>(std::floor(std::log10(std::abs(value)))));
  return text.erase(text.find_last_not_of('0') + 1);
}

std::string moment_text(double days, const Section& section, bool counts_from_1904) {
  const int64_t seconds = std::llround(days * kSecondsADay);
  std::string time = time_text(section.is_elapsed ? seconds : seconds % kSecondsADay);
  if (!section.has("s") && seconds % 60 == 0) time.resize(time.size() - 3);
  const bool has_time = section.is_elapsed || section.has("hs");
  if (has_time && !section.has("yd")) return time;
  // Excel takes 1900 for a leap year.
  const int64_t day = seconds / kSecondsADay;
  const std::string date = date_text(day - (counts_from_1904 ? 24'107 : day > 60 ? 25'569 : 25'568));
  return has_time ? date + ' ' + time : date;
}

std::string digits_text(double size, const Section& section) {
  const std::string_view symbols = section.symbols;
  const size_t point = std::min(symbols.find('.'), symbols.size());
  const std::string_view whole = symbols.substr(0, point);
  const std::string_view fraction = symbols.substr(point);
  const size_t last_digit = symbols.find_last_of("0#?");
  size *= std::pow(100, std::ranges::count(symbols, '%')) /
          std::pow(1000, std::ranges::count(symbols.substr(last_digit), ','));
  const auto needed = std::ranges::count(fraction, '0');
  const auto places = needed + std::ranges::count(fraction, '#') + std::ranges::count(fraction, '?');
  // Excel rounds halves up, and in decimal: 1.005 is a little less as a double.
  std::string digits = format_text("{:0{}.0f}", std::round(size * std::pow(10, places) * (1 + 0x1p-51)),
                                   places + std::ranges::count(whole, '0'));
  if (digits == "0" && places == 0 && whole.find('0') == kNotFound) digits.clear();
  std::string decimals = digits.substr(digits.size() - places);
  digits.resize(digits.size() - places);
  while (std::ssize(decimals) > needed && decimals.back() == '0') decimals.pop_back();
  if (whole.find(',') < last_digit) {
    for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(at, ",");
  }
  return decimals.empty() ? digits : digits + '.' + decimals;
}

// The UTF-16 unit of an escape at the start of the text.
std::optional<char32_t> escape_at(std::string_view text) {
  uint32_t unit = 0;
  const bool is_escape = text.size() >= 7 && text.starts_with("_x") && text[6] == '_' &&
                         std::from_chars(&text[2], &text[6], unit, 16).ptr == &text[6];
  return is_escape ? std::optional<char32_t>(unit) : std::nullopt;
}

}  // namespace

std::string_view builtin_format(int id) {
  static const std::map<int, std::string_view> codes = {{1, "0"},
                                                        {2, "0.00"},
                                                        {3, "#,##0"},
                                                        {4, "#,##0.00"},
                                                        {5, "$#,##0;($#,##0)"},
                                                        {6, "$#,##0;($#,##0)"},
                                                        {7, "$#,##0.00;($#,##0.00)"},
                                                        {8, "$#,##0.00;($#,##0.00)"},
                                                        {9, "0%"},
                                                        {10, "0.00%"},
                                                        {18, "h:mm"},
                                                        {19, "h:mm:ss"},
                                                        {20, "h:mm"},
                                                        {21, "h:mm:ss"},
                                                        {22, "y-m-d h:mm"},
                                                        {32, "h:mm"},
                                                        {33, "h:mm:ss"},
                                                        {37, "#,##0;(#,##0)"},
                                                        {38, "#,##0;(#,##0)"},
                                                        {39, "#,##0.00;(#,##0.00)"},
                                                        {40, "#,##0.00;(#,##0.00)"},
                                                        {45, "mm:ss"},
                                                        {46, "[h]:mm:ss"},
                                                        {47, "mm:ss"}};
  if (const auto found = codes.find(id); found != codes.end()) return found->second;
  // The later ranges are East Asia's.
  return (id >= 14 && id <= 17) || (id >= 27 && id <= 36) || (id >= 50 && id <= 58) ? "y-m-d" : "";
}

std::string number_text(double value, std::string_view code, bool counts_from_1904) {
  constexpr size_t kLongestCode = 255;
  constexpr double kLastDay = 2'958'466;  // in the year 9999
  if (code.size() > kLongestCode || !(std::abs(value) < 1e15)) return general_text(value);
  const std::vector<Section> sections = sections_of(code);
  const size_t index = value < 0 && sections.size() > 1 ? 1 : 0;
  const Section& section = sections[index];
  const std::string sign = value < 0 && index == 0 ? "-" : "";
  if (section.symbols == "general" && index == 0 && !section.is_irregular) return sign + general_text(std::abs(value));
  if (section.is_elapsed || section.has("ymdhs"))
    return value >= 0 && value < kLastDay ? moment_text(value, section, counts_from_1904) : general_text(value);
  if (!section.has("0#?") || section.symbols.find_first_not_of("0#?.,%") != kNotFound || sections[0].is_irregular ||
      section.is_irregular)
    return general_text(value);
  const std::string digits = digits_text(std::abs(value), section);
  const std::string text = sign + section.before + (digits.empty() ? "0" : digits) + section.after;
  return std::string(text::without_outer_blank(text));
}

std::string unescaped_text(std::string text) {
  if (text.find("_x") != kNotFound) {
    std::string plain;
    for (std::string_view rest = text; !rest.empty();) {
      const auto unit = escape_at(rest);
      if (!unit) plain += rest.front();
      rest.remove_prefix(unit ? 7 : 1);
      if (!unit) continue;
      if (const auto low = escape_at(rest); *unit >> 10 == 0x36 && low && *low >> 10 == 0x37) {
        text::append_code_point(plain, 0x10000 + ((*unit & 0x3FF) << 10) + (*low & 0x3FF));
        rest.remove_prefix(7);
      } else {
        text::append_code_point(plain, *unit >> 11 == 0x1B ? 0xFFFD : *unit);
      }
    }
    text = std::move(plain);
  }
  if (text.find('\r') != kNotFound) text = text::replaced(text::replaced(text, "\r\n", "\n"), "\r", "\n");
  return text;
}

}  // namespace ferrule::data
