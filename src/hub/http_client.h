#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "core/error.h"

namespace ferrule {

using Seconds = std::chrono::duration<double>;

// The server could not be reached, broke off or was overloaded. Trying again may help.
class NetworkError : public Error {
 public:
  using Error::Error;

  Seconds asked_pause{0};  // for which the server asked, before the next request
};

struct HttpResponse {
  long status = 0;
  std::map<std::string, std::string> headers;  // names in lower case

  bool succeeded() const { return status >= 200 && status < 300; }
  // Empty if there is none.
  std::string header(const std::string& name) const;
  // As in "HTTP status 403: REASON", with the hub's own words for it.
  std::string described() const;
};

struct HttpRequest {
  std::string url;
  Seconds patience{10};  // the longest silence to put up with
  uint64_t first_byte = 0;
  // Gets the body of a successful response, piece by piece. Without it the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view piece)> receive;
  // Whether to return this redirect instead of following it.
  std::function<bool(const HttpResponse&)> stop_at;
  uint64_t most_bytes = 0;  // asks for a range of this length; 0 for all from `first_byte` on
};

// libcurl, with waits that end on silence or a stop signal. Connections are reused.
class HttpClient {
 public:
  // `token` goes only to the scheme, host and port of `trusted_url`, wherever redirects lead.
  HttpClient(const std::string& trusted_url, std::string token);

  // Throws NetworkError, also for the statuses that mean "try later"; returns any other response.
  HttpResponse send(const HttpRequest& request);

 private:
  std::string trusted_origin_;
  std::string token_;
  std::shared_ptr<void> connections_;
};

// Percent-encodes all but letters, digits, "-._~" and the characters in `spared`.
std::string url_escaped(std::string_view text, std::string_view spared = "");

// Sleeps, but throws Interrupted as soon as a signal asks for a stop.
void interruptible_pause(Seconds duration);

}  // namespace ferrule
