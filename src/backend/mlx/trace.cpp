#include "backend/mlx/trace.h"

#include <mlx/memory.h>
#include <mlx/primitives.h>

#include <algorithm>
#include <ctime>
#include <unordered_set>

#include "core/error.h"

namespace ferrule::mlx {
namespace {

double thread_seconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

bool only_moves(std::string_view op) {
  constexpr std::array<std::string_view, 10> kOps = {"AsType", "Concatenate", "Contiguous", "Flatten", "Gather",
                                                     "Pad",    "Reshape",     "Unflatten",  "View",    "SliceUpdate"};
  return std::ranges::find(kOps, op) != kOps.end();
}

}  // namespace

Trace::Trace(const std::string& path) : file_(path, os::File::Mode::Append) {}

void Trace::count_call() {
  if (!started_) started_ = thread_seconds();
  ++counts_["calls"];
}

void Trace::count_ops(const Arrays& results, const std::function<void()>& submit) {
  const double before = thread_seconds();
  std::unordered_set<uintptr_t> seen;
  std::vector<std::pair<array, array>> moves;
  for (Arrays open = results; !open.empty();) {
    const array node = open.back();
    open.pop_back();
    if (node.status() != array::Status::unscheduled || !seen.insert(node.primitive_id()).second) continue;
    if (only_moves(node.primitive().name())) moves.emplace_back(node, node.inputs().front());
    open.insert(open.end(), node.inputs().begin(), node.inputs().end());
  }
  counts_["ops"] += seen.size();
  if (started_) *started_ += thread_seconds() - before;
  submit();
  // Whether a reshape copies is known only once it has been scheduled.
  for (const auto& [node, input] : moves) {
    if (node.buffer().ptr() != input.buffer().ptr()) counts_["copied_bytes"] += node.nbytes();
  }
}

void Trace::write_line() {
  std::string line = format_text(R"({{"host_seconds": {}, "peak_bytes": {})",
                                 started_ ? thread_seconds() - *started_ : 0.0, mx::get_peak_memory());
  for (const char* name : {"calls", "ops", "waits", "stored_bytes", "copied_bytes"})
    line += format_text(R"(, "{}": {})", name, counts_[name]);
  file_.write(line + "}\n");
  counts_.clear();
  started_.reset();
}

}  // namespace ferrule::mlx
