#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/jinja/value.h"

// Python's operations on strings.
namespace ferrule::jinja {

enum class Side : uint8_t { Left, Right, Both };
// Strips white space where `characters` is absent.
std::string_view stripped(std::string_view text, Side side, const Value& characters = {});

// Splits at runs of white space where `separator` is absent. A negative `limit` is none.
Items split(std::string_view text, const Value& separator, int64_t limit, Side from);
Items split_lines(std::string_view text, bool keep_ends);
std::string joined(const Items& items, std::string_view separator);
std::string repeated(std::string_view text, int64_t count);
std::string with_replacements(std::string_view text, std::string_view pattern, std::string_view replacement,
                              int64_t limit);
// Counts the worst case of looking for `pattern` in `text` as work.
void spend_on_search(std::string_view text, std::string_view pattern);

// Case changes map one character to one, so "ß" stays as it is.
enum class Casing : uint8_t {
  Lower,
  Upper,
  Capitalized,
  TitleAfterNonLetters,  // the method
  TitleAfterSpaces,      // the filter
};
std::string recased(std::string_view text, Casing casing);

// pattern % values, with %s, %r and %d; and pattern.format(...), with plain fields.
std::string percent_formatted(std::string_view pattern, const Items& values);
std::string brace_formatted(std::string_view pattern, const Arguments& arguments);

}  // namespace ferrule::jinja
