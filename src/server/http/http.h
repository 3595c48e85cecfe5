#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferrule::server {

// It lives until its response is written. Its errors are ApiErrors.
class Request {
 public:
  virtual ~Request() = default;

  // Empty if it is absent.
  virtual std::string header(const char* name) const = 0;
  // Also takes one of the places for requests at work. The bytes count as in flight until release_body().
  virtual std::string read_body() = 0;
  virtual void release_body() = 0;
  // Throws if the client has left, or the server is stopping.
  virtual void check_wanted() = 0;

  std::string method;
  std::string path;  // decoded, without its query
};

struct Response {
  // False once the client is gone.
  using Send = std::function<bool(std::string_view bytes)>;

  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  std::vector<std::pair<std::string, std::string>> headers;
  std::function<void(const Send& send)> stream;  // in place of the body
};

}  // namespace ferrule::server
