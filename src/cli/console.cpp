#include "cli/console.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

#include "core/log.h"
#include "core/os.h"
#include "core/printable.h"
#include "core/stopwatch.h"

namespace ferrule::cli {
namespace {

constexpr const char* kEraseLine = "\r\033[K";
constexpr int kBarWidth = 20;

bool bar_is_drawn = false;

void write_stderr(const std::string& text) { std::fputs(text.c_str(), stderr); }

}  // namespace

void print(std::string_view text) {
  clear_progress();
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    throw Error("cannot write to standard output");
  }
}

void print_json(const Json& value) { print(json_text(value) + '\n'); }

void show_progress(double share, const std::string& text, bool milestone) {
  static const bool in_terminal = os::is_terminal(os::Console::Errors);
  static Stopwatch since_drawn;
  if (!in_terminal) {
    if (milestone) write_stderr(text + '\n');
    return;
  }
  if (bar_is_drawn && share < 1 && since_drawn.seconds() < 0.1) return;
  since_drawn.lap();
  // A line that wraps could not be redrawn.
  const int room = std::max(0, os::terminal_columns() - 2);
  const int width = std::clamp(room - static_cast<int>(text.size()), 0, kBarWidth);
  std::string line = kEraseLine;
  for (int cell = 0; cell < width; ++cell) line += cell + 0.5 < share * width ? "█" : "░";
  write_stderr(line + ' ' + text.substr(0, static_cast<size_t>(room)));
  bar_is_drawn = true;
}

void show_download(std::string_view file, uint64_t done, uint64_t total) {
  show_progress(total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 1,
                format_text("{}: {} of {}", printable_message(file), format_bytes(done), format_bytes(total)),
                done == total);
}

void clear_progress() {
  if (bar_is_drawn) write_stderr(kEraseLine);
  bar_is_drawn = false;
}

void route_notices_around_progress() {
  set_log_sink([](const std::string& line) {
    clear_progress();
    write_stderr(line + '\n');
  });
}

std::string format_duration(double seconds) {
  const auto whole = std::llround(seconds);
  if (whole >= 3600) return format_text("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
  return format_text("{}:{:02}", whole / 60, whole % 60);
}

}  // namespace ferrule::cli
