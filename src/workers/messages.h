#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "plan/memory_plan.h"
#include "ranks/launcher.h"
#include "workers/model_pool.h"

// What a server and its workers say to each other.
namespace ferrule::workers {

using PoolBytes = std::map<std::string, size_t>;  // by "cpu" or "cuda:N"

// How a worker's weights differ from its model's folder, for the sake of adapters.
struct Variant {
  std::string quantize;  // as in Precision; empty for what the flags say
  bool layers_only = false;
  FolderVersion adapter;  // one that changes the base, and so has the worker to itself

  bool operator==(const Variant&) const = default;
};

// A worker's first command. It answers with Planned or Failure, and then waits for Load.
struct Setup {
  std::string model;    // its folder
  std::string device;   // empty for the one that the flags name
  int64_t context = 0;  // the most that requests will have
  int64_t adapter_rank = 0;
  bool alone = false;  // no other model is expected to want the device
  PoolBytes taken;     // by the server and its other workers
  Variant variant;
  FolderVersion files;  // the worker loads no other version of the model
};
struct Load {};
struct Add {
  uint64_t id = 0;
  Order order;
};
struct Cancel {
  uint64_t id = 0;
};
// Drop all requests, finish saving the cache, and end.
struct Finish {};

using Command = std::variant<Setup, Load, Add, Cancel, Finish>;

struct Failure {
  std::string message;
  bool lacks_memory = false;
  size_t needed_bytes = 0;
  size_t available_bytes = 0;
  bool files_changed = false;  // so that no worker can go on with this version
};
struct Planned {
  std::string device;
  std::string pool;  // the one that the device draws from
  PoolBytes peaks;
  PoolBytes budgets;  // for all: the server, its other workers and this one
  int64_t context = 0;
  int64_t cache_tokens = 0;
  int64_t max_sequences = 0;
  bool cramped = false;
  std::optional<Failure> misfit;
  std::vector<RankPlan> ranks;
};
struct Loaded {};
// Grammars are compiled one at a time, before their requests reach the scheduler.
struct Compiling {
  uint64_t id = 0;
};
struct Compiled {
  uint64_t id = 0;
  std::optional<std::string> error;
};
struct Stepped {
  std::vector<Update> updates;
  std::vector<uint64_t> running;
  SchedulerStats stats;
};
// Sent a few times a second while the worker makes progress or has nothing to do.
struct Pulse {};

// A Fault comes from the launcher of a worker that is several ranks, just before their end.
using Report = std::variant<Failure, Planned, Loaded, Compiling, Compiled, Stepped, Pulse, Fault>;

// The server's handle on a worker. No call waits for it.
class WorkerLink {
 public:
  virtual ~WorkerLink() = default;

  virtual int pid() const = 0;
  virtual void send(const Command& command) = 0;
  virtual void kill() = 0;
  // Empty for a single process.
  virtual std::vector<RankStatus> ranks() const { return {}; }
};

}  // namespace ferrule::workers
