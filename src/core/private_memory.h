#pragma once

#include <cstddef>

namespace ferrule::os {

// The resident memory without the pages of mapped files. Those hold the program's code, which all its processes share.
// Where the system does not tell them apart, all resident memory.
size_t private_memory();

}  // namespace ferrule::os
