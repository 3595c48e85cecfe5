#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule::jinja {

struct Token {
  enum class Kind : uint8_t { Text, PrintBegin, PrintEnd, TagBegin, TagEnd, Name, String, Integer, Float, Symbol, End };

  Kind kind;
  std::string text;  // a string's value, or a number without its underscores
  int line;
};

// Splits a template into tokens, the last of which is End, and applies white-space control with trim_blocks and
// lstrip_blocks on. `line` follows the reading, so that it places any InputError.
std::vector<Token> tokenize(std::string_view source, int& line);

}  // namespace ferrule::jinja
