#pragma once

#include <span>
#include <string>
#include <string_view>

#include "text/rules/rules.h"

namespace ferrule::text {

// A `format` of JSON Schema, as a pattern that only valid strings match. It leaves out rare forms, such as leap
// seconds.
struct StringFormat {
  std::string_view name;
  std::string pattern;
  Count length;  // of its matches
};

// Its patterns, from that with the longest matches to that with the shortest. None for a format that is not enforced.
std::span<const StringFormat> find_string_format(std::string_view name);

}  // namespace ferrule::text
