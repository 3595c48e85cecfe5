#pragma once

#include <cstddef>
#include <string_view>

#include "core/stopwatch.h"

namespace ferrule::text {

// While it lives, XGrammar's work on this thread ends with InputError once it passes either limit. What that work was
// changing must then be thrown away.
class Meter {
 public:
  // `task` completes "the constraint needs too much time ...".
  Meter(std::string_view task, double seconds, size_t bytes);
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  ~Meter();

  void charge(size_t bytes);
  double seconds_left() const { return seconds_; }
  size_t bytes_left() const { return bytes_; }
  // Under all meters of this thread so far: a measure of work that is the same on any machine.
  static size_t charges();

 private:
  std::string_view task_;
  double seconds_;
  size_t bytes_;
  Stopwatch watch_;
};

}  // namespace ferrule::text
