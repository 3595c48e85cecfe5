#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "placement/placement.h"
#include "plan/budget.h"
#include "plan/memory_plan.h"

namespace ferrule {

// The memories that a job may use: the computing device, any further devices, and host memory beside a GPU. A GPU that
// shares the RAM has one pool with the CPU, so there is no RAM to offload to.
class Pools {
 public:
  // `sharers` is the number of ranks on this machine, which each plan with their part of its free memory.
  Pools(MemoryLimits limits, Compile compile, int threads, int sharers)
      : limits_(std::move(limits)), compile_(compile), threads_(threads), sharers_(sharers) {}

  // The first is the computing device. One whose memory pool is here already brings no room, and is left out.
  void add(std::unique_ptr<Device> device, bool computes);
  Device& device() { return *pools_.front().device; }
  Context& context() { return pools_.front().context.value(); }

  void expect_on_host(const std::string& part, size_t bytes) { host_parts_[part] = bytes; }

  // Both give new homes for a placement: ones that only count, and real ones of the size last counted.
  std::vector<Placement::Home> count();
  std::vector<Placement::Home> reserve();
  // What was last counted, with that many calls in graphs.
  std::vector<PoolPlan> plans(size_t graph_calls) const;

 private:
  struct Pool {
    std::unique_ptr<Device> device;
    bool computes;
    // The process before it reserves anything. Taken once, so that the planner's attempts are comparable.
    size_t used = 0;
    size_t free = 0;
    std::optional<Workspace> workspace;
    std::optional<Context> context;
  };

  bool has(const std::string& memory_pool) const;
  size_t free_bytes(const Device& device) const;
  void name_idle_limits();
  std::vector<Placement::Home> homes();

  MemoryLimits limits_;
  Compile compile_;
  int threads_;
  int sharers_;
  std::deque<Pool> pools_;
  std::map<std::string, size_t> host_parts_;
};

}  // namespace ferrule
