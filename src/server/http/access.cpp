#include "server/http/access.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <cctype>

#include "server/api_error.h"

namespace ferrule::server {
namespace {

std::string lower_case(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char letter) { return std::tolower(letter); });
  return text;
}

// "[::1]:80" gives "::1".
std::string_view without_port(std::string_view host) {
  return host.starts_with('[') ? host.substr(1, host.find(']') - 1) : host.substr(0, host.find(':'));
}

bool is_key(std::string_view given, const std::string& key) {
  return given.size() == key.size() && CRYPTO_memcmp(given.data(), key.data(), key.size()) == 0;
}

}  // namespace

bool is_loopback(std::string_view host) {
  const bool is_numeric = host.find_first_not_of("0123456789.") == std::string_view::npos;
  return host == "localhost" || host == "::1" || (is_numeric && host.starts_with("127."));
}

void check_host(const Request& request) {
  const std::string host = lower_case(request.header("Host"));
  if (host.empty() || is_loopback(without_port(host))) return;
  throw ApiError(
      403, "forbidden_host",
      format_text("the server is not known as {}; use localhost, or start it with FERRULE_API_KEY or --api-key",
                  excerpt(host)));
}

void check_origin(const Request& request) {
  const std::string site = request.header("Sec-Fetch-Site");
  const std::string origin = lower_case(request.header("Origin"));
  const std::string host = lower_case(request.header("Host"));
  const bool own_site = site.empty() || site == "same-origin" || site == "none";
  const bool own_origin = origin.empty() || origin == "http://" + host || origin == "https://" + host;
  if (!own_site || !own_origin) throw ApiError(403, "forbidden_origin", "other web pages may not use this server");
}

void check_key(const Request& request, const std::string& key) {
  constexpr std::string_view kScheme = "bearer ";
  const std::string authorization = request.header("Authorization");
  const bool is_bearer = lower_case(authorization.substr(0, kScheme.size())) == kScheme;
  if (is_bearer && is_key(std::string_view(authorization).substr(kScheme.size()), key)) return;
  if (is_key(request.header("x-api-key"), key)) return;
  throw ApiError(401, "invalid_api_key", "the API key is missing or wrong; send it as a Bearer token or in x-api-key");
}

}  // namespace ferrule::server
