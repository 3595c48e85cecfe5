#pragma once

#include <functional>
#include <memory>

#include "core/process.h"
#include "workers/messages.h"

namespace ferrule::workers {

// What runs at the other end of a worker's socket. Any thread may call all but wait().
class WorkerChild {
 public:
  virtual ~WorkerChild() = default;

  virtual const os::Socket& socket() const = 0;
  virtual int pid() const = 0;
  virtual std::vector<RankStatus> ranks() const { return {}; }
  virtual void kill() = 0;
  // Says how it ended, after giving `report` what more is known of that.
  virtual std::string wait(const std::function<void(Report)>& report) = 0;
};

// It dies with the thread that starts it.
std::unique_ptr<WorkerChild> start_worker_process();
// Rank 0 is the worker. The hosts are checked first, and one that cannot take part is a Failure or is left out.
std::unique_ptr<WorkerChild> start_worker_ranks(Assignment assignment, bool may_drop_hosts);

}  // namespace ferrule::workers
