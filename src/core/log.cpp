#include "core/log.h"

#include <cstdio>
#include <mutex>
#include <utility>

#include "core/printable.h"

namespace ferrule {
namespace {

std::mutex sink_mutex;

LogSink& current_sink() {
  static LogSink sink = [](const std::string& line) { std::fputs((line + '\n').c_str(), stderr); };
  return sink;
}

}  // namespace

LogSink set_log_sink(LogSink sink) {
  const std::scoped_lock lock(sink_mutex);
  return std::exchange(current_sink(), std::move(sink));
}

void log_line(const std::string& line) {
  const std::scoped_lock lock(sink_mutex);
  current_sink()(printable_message(line));
}

}  // namespace ferrule
