#pragma once

#include <optional>
#include <string>

#include "text/jinja/value.h"

namespace ferrule::jinja {

// Python's str() and repr(). An undefined value's str() is empty.
std::string to_text(const Value& value);
std::string to_repr(const Value& value);

// The arguments of Python's json.dumps().
struct JsonStyle {
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
  bool ensure_ascii = false;
  bool sort_keys = false;
};
std::string to_json(const Value& value, const JsonStyle& style);

// The text with HTML's special characters escaped, unless it is marked safe.
std::string to_escaped(const Value& value);

}  // namespace ferrule::jinja
