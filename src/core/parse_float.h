#pragma once

#include <charconv>
#include <type_traits>

namespace ferrule {

// As std::from_chars of a double, which Apple's C++ library has only from macOS 26 on.
std::from_chars_result parse_float(const char* first, const char* last, double& number);

// std::from_chars for code that reads both integers and doubles.
template <class Number>
std::from_chars_result number_from_chars(const char* first, const char* last, Number& number) {
  if constexpr (std::is_integral_v<Number>) {
    return std::from_chars(first, last, number);
  } else {
    return parse_float(first, last, number);
  }
}

}  // namespace ferrule
