#pragma once

#include "data/formats/record_sink.h"
#include "data/formats/unpack.h"

namespace ferrule::data {

// Reads Arrow's IPC format a batch of rows at a time: a stream, as the datasets library saves it, or a Feather file.
// Throws InputError that starts with `name`.
void read_arrow(const std::string& name, const ReadBytes& read, const RecordSink& sink);

}  // namespace ferrule::data
