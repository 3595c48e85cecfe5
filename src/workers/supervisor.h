#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "workers/model_slot.h"

namespace ferrule::workers {

struct SupervisorOptions {
  double stall_seconds = 60;
  bool single_model = false;
  // Starts a worker, whose reports and end are then given to receive() and worker_ended().
  std::function<std::shared_ptr<WorkerLink>(const std::string& model)> launch;
  // What the server's own process holds.
  std::function<size_t()> server_bytes;
};

// Decides which models have a worker, and how much memory each may plan with. It has no thread, lock or clock: it
// only answers events, and no call waits.
class Supervisor {
 public:
  // The server's room to grow, for the bodies, threads and buffers of requests.
  static constexpr size_t kServerSlack = size_t{32} << 20;
  // A longer tick means that the server itself was not running, which is no worker's fault.
  static constexpr double kLongestTickSeconds = 0.25;

  explicit Supervisor(SupervisorOptions options) : options_(std::move(options)) {}

  // Whether a request would take a new worker, or only be a good moment for one.
  enum class Reload : uint8_t { None, Wanted, Needed };
  Reload reload_for(const ModelSpec& model, int64_t adapter_rank);
  // See ModelSlot::version().
  std::shared_ptr<Version> version_of(const std::string& model) const;
  std::vector<std::shared_ptr<Version>> versions_in_use() const;

  // Returns the id of the first order; the others' follow. `adapter_rank` is that of the adapter they name.
  uint64_t submit(const ModelSpec& model, int64_t adapter_rank, const std::shared_ptr<Mailbox>& mailbox,
                  std::vector<Order> orders);
  void cancel(const std::string& model, uint64_t first, size_t count);
  // The mailbox is accepted once a worker has come to that phase.
  void load(const ModelSpec& model, std::shared_ptr<Mailbox> mailbox, ModelSlot::Phase phase);
  void unload(const std::string& model);
  void configure(const ModelSpec& model);
  // Fails every request, now and later, and dismisses every worker.
  void close();

  void receive(const std::string& model, Report report);
  void worker_ended(const std::string& model, const std::string& how);
  void tick(double seconds);

  const std::map<std::string, ModelSlot>& slots() const { return slots_; }
  Totals totals() const;
  // What the plans of all workers hold.
  PoolBytes planned_bytes() const;
  // Of the pools that a worker has seen.
  const PoolBytes& budgets() const { return budgets_; }

 private:
  ModelSlot& slot_for(const ModelSpec& model);
  // It has less than it asked for, and the neighbour that was in its way is idle now.
  bool may_spread_out(const ModelSlot& slot);
  void advance();
  ModelSlot* next_in_line();
  void start_worker(ModelSlot& slot);
  void consider(ModelSlot& slot, Planned plan);
  void cannot_load(ModelSlot& slot, const Failure& failure, bool eviction_may_help);
  // The loaded, unpinned models but that one: the idle first, then the longest unused.
  std::vector<ModelSlot*> evictable(const ModelSlot& except);
  void make_room(ModelSlot& slot);
  void evict(ModelSlot& victim, const ModelSlot& newcomer);

  SupervisorOptions options_;
  Totals totals_;
  std::map<std::string, ModelSlot> slots_;
  PoolBytes budgets_;
  std::string device_;  // once a worker has chosen it, so that a full GPU never means the CPU
  uint64_t next_id_ = 1;
  uint64_t events_ = 0;
  bool closed_ = false;
};

}  // namespace ferrule::workers
