#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace ferrule::jinja {

// Throws InputError that starts with the line. As in Jinja, an unknown filter or test under an `if` is an error
// only once it is reached.
Block parse(std::string_view source);

}  // namespace ferrule::jinja
