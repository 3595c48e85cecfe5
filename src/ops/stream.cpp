#include "ops/stream.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "core/error.h"
#include "core/log.h"
#include "core/progress.h"

namespace ferrule {
namespace {

// Empties the list however its scope ends, so that calls of a failed list never run later.
struct Emptied {
  std::vector<Kernel>& calls;
  ~Emptied() { calls.clear(); }
};

// Gives one notice for each reason why a device falls back to an untuned kernel. A job may open several streams, one
// after the other, so the process remembers the reasons.
void report_slow_paths(const Workspace& workspace, const std::vector<Kernel>& calls) {
  static std::mutex mutex;
  static std::set<std::string> reported;
  if (workspace.counting()) return;
  const Device& device = workspace.device();
  for (const Kernel& call : calls) {
    const std::string reason = device.slow_path(call);
    if (reason.empty()) continue;
    const std::scoped_lock lock(mutex);
    if (reported.insert(reason).second) notice("Slow path on {}: {}", device.info().name, reason);
  }
}

}  // namespace

Stream::Stream(Workspace& workspace, Compile compile)
    : workspace_(workspace),
      compile_(compile),
      captures_(compile != Compile::Off && workspace.device().info().captures) {}

void Stream::flush() {
  if (pending_.empty()) return;
  const Emptied emptied{pending_};
  const auto scratch = scratch_for(pending_);
  report_slow_paths(workspace_, pending_);
  if (running()) workspace_.device().run(pending_, scratch);
}

void Stream::flush_as_graph() {
  const Emptied emptied{pending_};
  if (captures_ && workspace_.counting()) {
    counted_graph_calls_ += pending_.size();
  } else if (captures_ && !pending_.empty()) {
    if (Graph* graph = graph_for(pending_)) {
      if (running()) graph->launch();
      return;
    }
  }
  flush();
}

void Stream::upload(const Tensor& target, const void* source) {
  flush();
  if (running()) workspace_.device().upload(target, source);
}

void Stream::download(void* target, const Tensor& source) {
  flush();
  if (running()) workspace_.device().download(target, source);
  note_progress();
}

std::span<std::byte> Stream::scratch_for(const std::vector<Kernel>& calls) {
  size_t bytes = 0;
  for (const Kernel& call : calls) {
    bytes = std::max(bytes, workspace_.device().scratch_bytes(call));
    if (workspace_.counting()) workspace_.count_temporary_bytes(workspace_.device().temporary_bytes(call));
  }
  // Taking it counts the peak while planning, and checks the plan afterwards.
  Arena& scratch = workspace_[Region::Scratch];
  scratch.take(DType::F32, 1, static_cast<int64_t>(ceil_div(bytes, sizeof(float))));
  scratch.release_to(0);
  return scratch.memory();
}

Graph* Stream::graph_for(const std::vector<Kernel>& calls) {
  if (const auto known = std::ranges::find(graphs_, calls, &Captured::calls); known != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, known);
    return known->graph.get();
  }
  report_slow_paths(workspace_, calls);
  if (graphs_.size() == kMaxGraphs) graphs_.pop_back();
  try {
    graphs_.push_front({calls, workspace_.device().capture(calls, scratch_for(calls))});
    note_progress();
    return graphs_.front().graph.get();
  } catch (const CaptureError& error) {
    if (compile_ == Compile::On) {
      throw CaptureError("graph capture failed: {}. Nothing was changed; --compile auto or off runs without graphs",
                         error.what());
    }
    notice("Graph capture failed, so the job goes on without graphs: {}", error.what());
    captures_ = false;
    return nullptr;
  }
}

}  // namespace ferrule
