#pragma once

#include <string>
#include <vector>

#include "nn/config.h"

// Format 1 of a checkpoint, which Ferrule 0.1.0 wrote. Its settings have phrases for keys, and numbers for choices.
namespace ferrule {

// The same settings as format 2 has them.
Config migrated_from_v1(const Config& settings);
// The keys of format 2 whose values such a run had, but did not store.
std::vector<std::string> unrecorded_in_v1();

}  // namespace ferrule
