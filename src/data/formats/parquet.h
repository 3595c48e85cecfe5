#pragma once

#include "data/formats/record_sink.h"

namespace ferrule::data {

// Streams the rows through DuckDB. It is large, so it is loaded only now. Throws InputError that names the file.
void read_parquet(const std::filesystem::path& path, const RecordSink& sink);

}  // namespace ferrule::data
