#pragma once

#include <string>
#include <string_view>

#include "server/http/http.h"

// Who may use the server. The checks throw ApiError.
namespace ferrule::server {

bool is_loopback(std::string_view host);

// A page whose own name is made to resolve to this machine passes for the same origin, but still sends that name.
void check_host(const Request& request);
// Browsers say which page a request comes from.
void check_origin(const Request& request);
void check_key(const Request& request, const std::string& key);

}  // namespace ferrule::server
