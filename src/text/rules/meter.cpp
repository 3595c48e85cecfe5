#include "text/rules/meter.h"

#include <algorithm>
#include <string>

#include "core/error.h"

namespace ferrule::text {
namespace {

constexpr size_t kChargesPerLook = 256;
// A longer gap between two looks at the clock means that the process was not running.
constexpr double kLongestGapSeconds = 0.05;

thread_local Meter* running = nullptr;
thread_local size_t charge_count = 0;

}  // namespace

Meter::Meter(std::string_view task, double seconds, size_t bytes) : task_(task), seconds_(seconds), bytes_(bytes) {
  running = this;
}

Meter::~Meter() { running = nullptr; }

size_t Meter::charges() { return charge_count; }

void Meter::charge(size_t bytes) {
  if (++charge_count % kChargesPerLook == 0) seconds_ -= std::min(watch_.lap(), kLongestGapSeconds);
  if (seconds_ < 0 || bytes > bytes_) {
    throw InputError(
        "the constraint needs too much {} {}; give it fewer alternatives, smaller counts, or fewer ways to "
        "match the same text",
        seconds_ < 0 ? "time" : "memory", task_);
  }
  bytes_ -= bytes;
}

}  // namespace ferrule::text

// cmake/xgrammar builds the library to call these.
namespace xgrammar {

void Charge(std::size_t bytes) {
  if (ferrule::text::running) ferrule::text::running->charge(bytes);
}

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw ferrule::InputError("the grammar cannot be used: {}", message);
}

// With the rules that Ferrule gives it, it only remarks on tokens that it rejects and on lengths that end in an escape.
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/, const std::string& /*message*/) {}

}  // namespace xgrammar
