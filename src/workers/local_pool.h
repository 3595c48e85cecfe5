#pragma once

#include <cstdint>
#include <memory>

#include "jobs/serve_job.h"
#include "ranks/reports.h"
#include "workers/catalog_options.h"
#include "workers/model_pool.h"

namespace ferrule::workers {

struct PoolOptions {
  CatalogOptions catalog;
  ServeOptions serve = {.max_sequences = 0, .adapter_slots = 8};  // for every worker; see WorkerJob
  int64_t max_requests = 256;
  double stall_seconds = 60;
  Assignment ranks;  // if there are any, a worker is these, running that command
};

// A pool whose workers are started from this machine. Destroying it waits until they have ended.
class LocalPool : public ModelPool {
 public:
  // Starts no worker. Throws InputError for a model, adapter or settings file that cannot be used.
  static std::unique_ptr<LocalPool> open(const PoolOptions& options);

  // Returns once the pinned models are loaded or have failed. Throws InputError or MemoryError if the one that
  // --model names fails, and Interrupted on a stop signal.
  virtual void load_pinned() = 0;
  // Ends all requests with an error, and tells the workers to leave.
  virtual void close() = 0;
};

}  // namespace ferrule::workers
