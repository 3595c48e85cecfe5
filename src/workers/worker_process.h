#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <string>
#include <thread>

#include "workers/worker_child.h"

namespace ferrule::workers {

// A worker's process or ranks, with a thread that reads from it and one that writes to it.
class WorkerProcess final : public WorkerLink {
 public:
  // Both are called on the reading thread, and on_end last, once the process is gone.
  struct Listener {
    std::function<void(Report report)> on_report;
    std::function<void(const std::string& how)> on_end;
  };

  // `greeting` is the first frame. Throws what `start` does, and then calls no listener.
  WorkerProcess(const std::function<std::unique_ptr<WorkerChild>()>& start, std::string greeting, Listener listener);
  // Kills the process if it still runs, and waits for on_end.
  ~WorkerProcess() override;

  int pid() const override { return child_->pid(); }
  void send(const Command& command) override;
  void kill() override { child_->kill(); }
  std::vector<RankStatus> ranks() const override { return child_->ranks(); }
  // Whether on_end has returned.
  bool done() const { return done_; }

 private:
  void read_all() noexcept;
  void write_all() noexcept;

  Listener listener_;
  std::unique_ptr<WorkerChild> child_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> outbox_;
  bool closing_ = false;
  std::atomic<bool> done_ = false;
  std::thread reader_;
  std::thread writer_;
};

}  // namespace ferrule::workers
