#pragma once

#include <semaphore>

#include "server/http/http.h"
#include "server/service.h"

namespace ferrule::server {

// Checks who is asking, runs the route, and turns any failure into an error in the client's dialect.
class Router {
 public:
  explicit Router(Service& service) : service_(service) {}

  Response respond(Request& request);

 private:
  struct Match;

  Response dispatch(const Match& match, Request& request);
  Step prepare(const Match& match, Request& request);

  Service& service_;
  std::counting_semaphore<> large_bodies_{4};  // parsed at once, since that multiplies their bytes
};

}  // namespace ferrule::server
