#pragma once

#include <string_view>
#include <vector>

#include "core/json.h"
#include "text/json_values.h"

// What the parser and the constraints both need to know of tools and their JSON schemas. Nothing here throws.
namespace ferrule::text {

struct Tool {
  std::string_view name;
  const Json* parameters;  // null if it has none
  bool strict = false;
};

// Views into a list in the layout of OpenAI's chat completions. Entries without a name are left out.
std::vector<Tool> list_tools(const Json& tools);

// What a schema lets one parameter be.
struct ParameterType {
  bool declared = false;
  Types types = kAnyType;
  std::vector<std::string_view> listed_strings;  // by "enum" and "const"
};

ParameterType parameter_type(const Json& parameters, std::string_view name);

}  // namespace ferrule::text
