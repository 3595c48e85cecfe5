#pragma once

#include "data/record_parts.h"

namespace ferrule::data {

// A preference, in the shapes of TRL, Alpaca, ShareGPT, Orca and OpenAI. Throws InputError if its answers have no
// prompt in common.
Reading read_pair(RecordParts& record);

}  // namespace ferrule::data
