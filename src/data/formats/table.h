#pragma once

#include "data/formats/record_sink.h"
#include "data/text_reader.h"

namespace ferrule::data {

// Reads CSV or TSV as spreadsheets write it. The header is found by the columns that it names, and gives the separator.
void read_table(TextReader& reader, const RecordSink& sink);

enum class Likeness : uint8_t { No, Perhaps, Yes };
// Whether a file that starts so is a table. Perhaps, if its rows are regular but no header names a known column.
Likeness resembles_table(std::string_view start, const Columns& columns);

}  // namespace ferrule::data
