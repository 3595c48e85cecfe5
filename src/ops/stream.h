#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "ops/workspace.h"

namespace ferrule {

enum class Compile : uint8_t { Auto, On, Off };

// Collects kernel calls and hands them to the device in lists, eagerly or as graphs.
//
// A graph is found by the very calls that it holds, so it can never be stale; and since a list is complete
// before anything runs, a failed capture has changed nothing. In a counting workspace nothing runs.
class Stream {
 public:
  static constexpr size_t kMaxGraphs = 96;

  Stream(Workspace& workspace, Compile compile);

  void launch(const Kernel& call) { pending_.push_back(call); }
  void flush();
  // For lists that will come again with the same shapes and addresses.
  void flush_as_graph();

  // These flush first.
  void upload(const Tensor& target, const void* source);
  void download(void* target, const Tensor& source);
  // Work that the host must do after the calls so far, and before the next.
  template <class Work>
  void on_host(const Work& work) {
    flush();
    if (running()) work();
  }

  // While set, graphs are captured but nothing runs, so that a job can capture before its first step.
  void set_dry_run(bool dry_run) { is_dry_run_ = dry_run; }
  bool is_dry_run() const { return is_dry_run_; }
  bool captures() const { return captures_; }
  // The calls that flush_as_graph() has seen in a counting workspace.
  size_t counted_graph_calls() const { return counted_graph_calls_; }

 private:
  struct Captured {
    std::vector<Kernel> calls;
    std::unique_ptr<Graph> graph;
  };

  bool running() const { return !is_dry_run_ && !workspace_.counting(); }
  std::span<std::byte> scratch_for(const std::vector<Kernel>& calls);
  Graph* graph_for(const std::vector<Kernel>& calls);

  Workspace& workspace_;
  Compile compile_;
  bool captures_;
  bool is_dry_run_ = false;
  size_t counted_graph_calls_ = 0;
  std::vector<Kernel> pending_;
  std::list<Captured> graphs_;  // most recently used first
};

}  // namespace ferrule
