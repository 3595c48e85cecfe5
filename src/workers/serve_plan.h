#pragma once

#include "workers/local_pool.h"

namespace ferrule::workers {

struct ServePlan {
  MemoryPlan memory;  // of the worker and the server together
  int64_t context = 0;
};

// For the one model that the options name. It opens the device in this process.
ServePlan plan_serving(const PoolOptions& options);

}  // namespace ferrule::workers
