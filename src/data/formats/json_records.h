#pragma once

#include "data/formats/record_sink.h"
#include "data/text_reader.h"

namespace ferrule::data {

// Reads objects that follow each other, on one line each or on several; or the elements of one array, which may be a
// field of an object, as in {"data": [...]}. It only finds where each starts and ends, and the parser judges the rest.
void read_json(TextReader& reader, const RecordSink& sink);

// With null for each NaN, Infinity and -Infinity, which Python and DuckDB write and JSON does not have. Empty if the
// text has none of those words.
std::string with_finite_numbers(std::string_view json);

}  // namespace ferrule::data
