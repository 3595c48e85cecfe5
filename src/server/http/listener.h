#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>

#include "server/http/http.h"
#include "server/http/http_limits.h"

namespace ferrule::server {

// HTTP/1.1 on one port, within the limits.
class Listener {
 public:
  // It turns its own failures into responses.
  using Handler = std::function<Response(Request&)>;

  // Throws InputError if the port cannot be bound.
  Listener(const std::string& host, int port, size_t max_requests, const HttpLimits& limits, Handler handler);
  ~Listener();

  void start();
  int port() const;

 private:
  class Server;

  std::unique_ptr<Server> server_;
};

}  // namespace ferrule::server
