#pragma once

#include <chrono>
#include <functional>

#include "server/apis/response_store.h"
#include "server/http/http.h"
#include "server/http/http_server.h"
#include "server/metrics.h"

namespace ferrule::server {

// What all routes share.
struct Service {
  HttpOptions options;
  ModelPool& pool;
  Metrics metrics;
  ResponseStore responses = ResponseStore();
};

// The part of a route that may wait. The request's body and its JSON are gone by then.
using Step = std::function<Response(Request&)>;

// The longest wait for the pool between two looks at the client.
constexpr Ticket::Duration kPatience{100};

}  // namespace ferrule::server
