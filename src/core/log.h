#pragma once

#include <functional>
#include <string>

#include "core/error.h"

namespace ferrule {

using LogSink = std::function<void(const std::string& line)>;

// Replaces the sink, which starts as stderr, and returns the old one.
LogSink set_log_sink(LogSink sink);
void log_line(const std::string& line);

// Tells the user something that is not a result.
template <class... Args>
void notice(fmt::format_string<Args...> pattern, Args&&... arguments) {
  log_line(format_arguments(pattern.get(), fmt::make_format_args(arguments...)));
}

}  // namespace ferrule
