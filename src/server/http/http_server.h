#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "server/http/http_limits.h"
#include "workers/model_pool.h"

namespace ferrule::server {

struct HttpOptions {
  enum class KeepAlive : uint8_t { Chunk, Comment, Off };

  std::string host = "127.0.0.1";
  int port = 8000;  // 0 picks one
  std::string api_key;
  KeepAlive keep_alive = KeepAlive::Chunk;
  double keep_alive_seconds = 10;
  int64_t max_requests = 256;  // that the pool may hold, running and queued together
  HttpLimits limits;
};

// The APIs and the web page.
class HttpServer {
 public:
  // Binds the port. Throws InputError if it is busy, or if the address is not loopback and there is no key.
  HttpServer(const HttpOptions& options, ModelPool& pool);
  // Ends open requests with an error, and waits for their threads.
  ~HttpServer();

  // Serves on threads of its own.
  void start();
  std::string url() const;

 private:
  struct Parts;

  std::unique_ptr<Parts> parts_;
};

}  // namespace ferrule::server
