#include "server/http/http_server.h"

#include "core/heap.h"
#include "server/http/access.h"
#include "server/http/listener.h"
#include "server/http/router.h"

namespace ferrule::server {

struct HttpServer::Parts {
  Parts(const HttpOptions& options, ModelPool& pool)
      : service{.options = options, .pool = pool},
        router(service),
        listener(options.host, options.port, options.max_requests, options.limits,
                 [this](Request& request) { return router.respond(request); }) {}

  Service service;
  Router router;
  Listener listener;
};

HttpServer::HttpServer(const HttpOptions& options, ModelPool& pool) {
  if (options.api_key.empty() && !is_loopback(options.host)) {
    throw InputError("other machines could reach {}; set FERRULE_API_KEY or give --api-key, or use --host 127.0.0.1",
                     options.host);
  }
  if (options.port < 0 || options.port > UINT16_MAX) throw InputError("--port must be from 0 to {}", UINT16_MAX);
  os::return_large_blocks();
  parts_ = std::make_unique<Parts>(options, pool);
}

HttpServer::~HttpServer() = default;

void HttpServer::start() { parts_->listener.start(); }

std::string HttpServer::url() const {
  const std::string& host = parts_->service.options.host;
  const bool is_ipv6 = host.find(':') != std::string::npos;
  return format_text("http://{}:{}", is_ipv6 ? "[" + host + "]" : host, parts_->listener.port());
}

}  // namespace ferrule::server
