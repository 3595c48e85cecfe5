#include "server/http/router.h"

#include <array>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/log.h"
#include "server/admin_page.h"
#include "server/api_error.h"
#include "server/http/access.h"
#include "server/routes.h"

namespace ferrule::server {
namespace {

struct Route {
  std::string_view method;
  std::string_view pattern;
  Step (*prepare)(const Query&);
};

constexpr std::string_view kId = "{id}";
constexpr auto kRoutes = std::to_array<Route>({
    {"POST", "/v1/chat/completions", chat_completions},
    {"POST", "/v1/completions", completions},
    {"POST", "/v1/responses", responses},
    {"POST", "/v1/embeddings", embeddings},
    {"POST", "/v1/messages", messages},
    {"POST", "/v1/messages/count_tokens", count_tokens},
    {"POST", "/tokenize", tokenize},
    {"POST", "/detokenize", detokenize},
    {"POST", "/v1/models/{id}/load", load_model},
    {"POST", "/v1/models/{id}/unload", unload_model},
    {"POST", "/v1/load_lora_adapter", load_adapter},
    {"GET", "/v1/models", list_models},
    {"GET", "/v1/models/status", models_status},
    {"GET", "/v1/models/{id}", show_model},
    {"GET", "/health", health},
    {"GET", "/api/status", server_status},
    {"GET", "/metrics", metrics},
    {"PUT", "/admin/api/models/{id}/settings", change_settings},
    {"POST", "/admin/api/hf/download", download_model},
});

constexpr const char* kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

// An id may hold slashes.
bool matches(std::string_view pattern, std::string_view path, std::string& id) {
  const size_t start = pattern.find(kId);
  if (start == std::string_view::npos) return path == pattern;
  const std::string_view ending = pattern.substr(start + kId.size());
  if (path.size() <= start + ending.size() || !path.starts_with(pattern.substr(0, start)) || !path.ends_with(ending)) {
    return false;
  }
  id = path.substr(start, path.size() - start - ending.size());
  return true;
}

Response page_response(const PageFile& file) {
  return {.content_type = std::string(file.content_type),
          .body = std::string(file.content),
          .headers = {{"Content-Security-Policy", kPagePolicy}, {"Referrer-Policy", "same-origin"}}};
}

Dialect dialect_of(const Request& request) {
  const bool is_anthropic = request.path.starts_with("/v1/messages") || !request.header("anthropic-version").empty();
  return is_anthropic ? Dialect::Anthropic : Dialect::OpenAi;
}

}  // namespace

struct Router::Match {
  explicit Match(const Request& request) : method(request.method == "HEAD" ? "GET" : request.method) {
    for (const Route& candidate : kRoutes) {
      if (route == nullptr && candidate.method == method && matches(candidate.pattern, request.path, id)) {
        route = &candidate;
      }
    }
    for (const PageFile& file : admin_files()) {
      if (method == "GET" && file.route == request.path) page = &file;
    }
  }

  std::string label() const {
    return std::string(route != nullptr ? route->pattern : page != nullptr ? "/admin" : "other");
  }

  std::string method;
  const Route* route = nullptr;
  const PageFile* page = nullptr;
  std::string id;
};

Response Router::respond(Request& request) {
  const Match match(request);
  Response response;
  try {
    response = dispatch(match, request);
  } catch (const std::exception&) {
    const ApiError error = current_error();
    if (error.status == 500) notice("{} failed: {}", match.label(), error.what());
    response = error_response(error, dialect_of(request));
  }
  service_.metrics.count_request(match.label(), response.status);
  return response;
}

Response Router::dispatch(const Match& match, Request& request) {
  const std::string& key = service_.options.api_key;
  if (key.empty()) check_host(request);
  // A link from anywhere may lead to the page, which holds nothing and asks for the key itself.
  if (match.page != nullptr) return page_response(*match.page);
  if (match.method == "GET" && request.path == "/") {
    return {.status = 302, .content_type = "text/plain", .headers = {{"Location", "/admin"}}};
  }
  check_origin(request);
  if (match.route == nullptr) {
    throw ApiError(404, "not_found", format_text("there is no route {} {}", request.method, excerpt(request.path)));
  }
  if (!key.empty() && match.route->prepare != health) check_key(request, key);
  const Step step = prepare(match, request);
  request.release_body();
  return step(request);
}

Step Router::prepare(const Match& match, Request& request) {
  std::string body = match.method == "GET" ? "" : request.read_body();
  const auto release = [](std::counting_semaphore<>* turns) { turns->release(); };
  std::unique_ptr<std::counting_semaphore<>, decltype(release)> turn;
  const auto take_turn = [&, is_large = body.size() > service_.options.limits.small_body_bytes] {
    if (!is_large) return;
    while (!large_bodies_.try_acquire_for(kPatience)) request.check_wanted();
    turn.reset(&large_bodies_);
  };
  const auto await = [&](Ticket& ticket) {
    if (ticket.await_acceptance({})) return;
    turn.reset();
    while (!ticket.await_acceptance(kPatience)) request.check_wanted();
    take_turn();
  };
  take_turn();
  const Json json = parse_body(std::exchange(body, {}));
  return match.route->prepare({service_, Fields(json), match.id, await});
}

}  // namespace ferrule::server
