#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <type_traits>
#include <variant>
#include <vector>

// The values of settings, and how they are read from text. A parser throws InputError with the reason alone.
namespace ferrule::settings {

constexpr int64_t kMaxCount = int64_t{1} << 30;  // of any setting that has no bound of its own

struct Range {
  double lowest = 0;
  double highest = kMaxCount;
  bool above_lowest = false;
  bool below_highest = false;

  // Throws InputError unless the number is in it.
  void check(double number) const;
};

double parse_number(const std::string& text, Range range);
int64_t parse_integer(const std::string& text, Range range);
// Seconds, or a number with s, m, h or d.
double parse_duration(const std::string& text);
// The items of a list that is joined by commas.
std::vector<std::string> parse_list(const std::string& text);

// What a setting holds, whatever its type in an options struct. The first stands for none.
using Value = std::variant<std::monostate, bool, int64_t, uint64_t, double, std::string, std::vector<std::string>,
                           std::vector<double>>;

template <class Type>
Value value_of(const Type& value) {
  if constexpr (std::is_floating_point_v<Type>) {
    return static_cast<double>(value);
  } else if constexpr (std::is_same_v<Type, std::filesystem::path>) {
    return value.string();
  } else if constexpr (std::is_integral_v<Type> && !std::is_same_v<Type, bool>) {
    return std::conditional_t<std::is_signed_v<Type>, int64_t, uint64_t>{value};
  } else {
    return value;
  }
}

template <class Type>
Value value_of(const std::optional<Type>& value) {
  return value ? value_of(*value) : Value();
}

}  // namespace ferrule::settings
