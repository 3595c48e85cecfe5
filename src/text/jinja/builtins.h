#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace ferrule::jinja {

// A filter, test or method, applied to `self`.
using Builtin = Value (*)(const Value& self, const Arguments& arguments);

// Each gives null for a name that is not supported.
Builtin find_filter(std::string_view name);
Builtin find_test(std::string_view name);
Builtin find_method(const Value& self, std::string_view name);

// These throw InputError instead.
Builtin require_filter(std::string_view name);
Builtin require_test(std::string_view name);

// Adds range, dict, raise_exception and strftime_now.
void add_globals(Entries& variables);
// The entries that dict(...) and namespace(...) make of their arguments.
Entries entries_from(const Arguments& arguments);
// A dict's entries as pairs.
Items pairs_of(const Value& dict);

}  // namespace ferrule::jinja
