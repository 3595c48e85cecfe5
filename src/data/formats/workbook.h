#pragma once

#include <map>

#include "data/formats/record_sink.h"

namespace ferrule::data {

// Reads the tables on some sheets of a workbook, each given by its name and with the index that its records get as
// their file. With the empty name for all sheets. Of several, those that are hidden or name no layout's columns are
// left out, and it says so.
void read_workbook(const std::filesystem::path& path, const std::map<std::string, size_t>& sheets,
                   const RecordSink& sink);

}  // namespace ferrule::data
