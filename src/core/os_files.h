#pragma once

#include <cstdint>
#include <filesystem>
#include <system_error>

namespace ferrule::os {

// Opens /dev/null for each standard stream that is closed. The next file to be opened would else take its place, and
// get what is printed.
void fill_closed_streams();

// Creates the file, and has the disk set that many bytes aside for it.
std::error_code allocate_file(const std::filesystem::path& path, uint64_t bytes);

// Whether only this process can read it, or only once: a pipe, a terminal, or a name for one of its descriptors.
bool is_stream(const std::filesystem::path& path);

}  // namespace ferrule::os
