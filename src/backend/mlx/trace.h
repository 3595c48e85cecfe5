#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "backend/mlx/arrays.h"
#include "core/os.h"

namespace ferrule::mlx {

// Counts that stand in for speed, written as a line of JSON whenever all work is done.
class Trace {
 public:
  explicit Trace(const std::string& path);

  // Calls `submit`, which has MLX schedule `results`, and counts their ops.
  void count_ops(const Arrays& results, const std::function<void()>& submit);
  void count_call();
  void count_wait() { ++counts_["waits"]; }
  void count_stored(size_t bytes) { counts_["stored_bytes"] += bytes; }
  void write_line();

 private:
  os::File file_;
  std::map<std::string, size_t> counts_;
  std::optional<double> started_;  // this thread's CPU time, moved on by what counting took
};

}  // namespace ferrule::mlx
