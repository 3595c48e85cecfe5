#pragma once

#include "data/formats.h"
#include "data/formats/record_sink.h"
#include "data/text_reader.h"

namespace ferrule::data {

// Gives a record with a `text` for each line, paragraph or document.
void read_prose(TextReader& reader, TextUnit unit, const RecordSink& sink);

// What a .txt file holds, by its start: Json, Table or Text. Throws InputError if that would be a guess.
Format format_of_text(TextReader& reader, const Columns& columns);
// For a pipe or a file without a telling name: Table if it surely is one, and else Json.
Format format_of_records(TextReader& reader, const Columns& columns);

}  // namespace ferrule::data
