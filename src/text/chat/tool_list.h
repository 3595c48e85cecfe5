#pragma once

#include <string_view>

#include "core/json.h"

// A table has one set of columns for all its rows, so Arrow pads each tool and call with nulls for the fields of all
// others. Training on those would teach parameters that do not exist.
namespace ferrule::text {

// Tools in the layout of OpenAI's chat completions, which templates expect, and without such padding. They may come in
// that layout, bare, or in Anthropic's; as a list, alone, or as JSON in a string. Throws InputError.
Json standard_tools(const Json& tools);

// Removes each null argument that the tool, one of standard_tools(), does not declare or cannot take.
void drop_padding(Json& arguments, std::string_view tool, const Json& tools);

}  // namespace ferrule::text
