#pragma once

#include <functional>
#include <optional>

#include "core/process.h"
#include "plan/runtime.h"

namespace ferrule::workers {

// What a worker needs as the first of several ranks.
struct FirstRank {
  ModelOptions model;  // in place of the server's
  double stall_seconds = 0;
};

// Serves one model to the server at the other end. Its threads cannot all be made to stop, and nothing that it holds
// needs tidying, so whichever of them finds the work over calls `end_process`, which must not return.
void run_worker(const os::Socket& server, std::function<void(int status)> end_process,
                std::optional<FirstRank> rank = {});

}  // namespace ferrule::workers
