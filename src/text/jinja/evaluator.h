#pragma once

#include <string>

#include "core/json.h"
#include "text/jinja/syntax.h"

namespace ferrule::jinja {

// Runs a parsed template on an object of variables. Throws InputError, which starts with the line if one is at fault.
std::string render(const Block& program, const Json& variables);

}  // namespace ferrule::jinja
