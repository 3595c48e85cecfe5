#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/json.h"

// Looking into JSON that a client or a model wrote. No value, however wrong, makes these throw.
namespace ferrule::text {

// A set of JSON types.
using Types = uint8_t;
constexpr Types kNull = 1, kBoolean = 2, kInteger = 4, kFraction = 8, kString = 16, kArray = 32, kObject = 64;
constexpr Types kNumber = kInteger | kFraction, kAnyType = 127;

Types type_of(const Json& value);
// Those that a "type" keyword names; none for a name that is not a type.
Types named_types(const Json& keyword);

// Null if `object` is no object or lacks the key.
const Json* member(const Json& object, std::string_view key);
// Follows a "$ref" such as "#/$defs/point". Null if it leads nowhere, or out of the document.
const Json* resolve_reference(const Json& root, const Json& reference);

// Returns false if the text is not JSON.
bool try_parse_json(std::string_view text, Json& value);
// With the spaces of Python's json.dumps, which is what templates print and models have seen.
std::string spaced_json(const Json& value);
// The text as it stands between the quotes of a JSON string.
std::string json_escaped(std::string_view text);

}  // namespace ferrule::text
