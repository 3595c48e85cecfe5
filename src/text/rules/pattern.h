#pragma once

#include <functional>
#include <string_view>

#include "text/rules/formats.h"
#include "text/rules/rules.h"

// Regular expressions as JavaScript and JSON Schema write them. Both functions throw InputError that names any syntax
// that a grammar cannot express.
namespace ferrule::text {

// How a character of the set is written in the reply.
using Spelling = std::function<Expression(const Characters&)>;

// The texts that the pattern matches from end to end.
Expression whole_matches(std::string_view pattern, Rules& rules, const Spelling& spell);
// The texts of a given length in which the pattern is found.
Expression texts_with_match(std::string_view pattern, Count length, Rules& rules, const Spelling& spell);

// The same for a format.
Expression texts_of_format(std::span<const StringFormat> format, Count length, Rules& rules, const Spelling& spell);

}  // namespace ferrule::text
