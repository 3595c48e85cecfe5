#pragma once

#include <cstdint>
#include <vector>

#include "workers/downloads.h"
#include "workers/listing.h"
#include "workers/supervisor.h"

namespace ferrule::workers {

// What only the server's own process knows.
struct ServerFigures {
  bool ready = false;
  double uptime_seconds = 0;
  int64_t tickets = 0;
  int64_t max_tickets = 0;
  int64_t rejected = 0;
  size_t resident_bytes = 0;
  size_t host_budget = 0;  // until a worker has planned
  std::vector<Download> downloads;
};

Json describe_status(const Listing& listing, const Supervisor& supervisor, const ServerFigures& server);

}  // namespace ferrule::workers
