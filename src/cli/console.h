#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/json.h"

// Results go to stdout, and all else to stderr.
namespace ferrule::cli {

// Throws Error if stdout takes no more.
void print(std::string_view text);
void print_json(const Json& value);

// A progress bar that redraws itself in a terminal, and that notices do not garble. Elsewhere only
// milestones are written, each on its own line.
void show_progress(double share, const std::string& text, bool milestone);
void show_download(std::string_view file, uint64_t done, uint64_t total);
void clear_progress();
void route_notices_around_progress();

// "1:02:03" or "2:03".
std::string format_duration(double seconds);

}  // namespace ferrule::cli
