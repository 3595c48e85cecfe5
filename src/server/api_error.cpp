#include "server/api_error.h"

#include <new>
#include <nlohmann/json.hpp>
#include <utility>

#include "workers/model_pool.h"

namespace ferrule::server {
namespace {

constexpr const char* kOverflowCode = "context_length_exceeded";
constexpr int kDoesNotFit = 507;

ApiError translate(const ServeError& error) {
  switch (error.kind) {
    case ServeError::Kind::BadRequest:
      return {400, "invalid_request", error.what()};
    case ServeError::Kind::UnknownModel:
      return {404, "model_not_found", error.what(), "model"};
    case ServeError::Kind::ContextOverflow:
      return ApiError::overflow(error.prompt_tokens, error.context);
    case ServeError::Kind::Overloaded:
      return {503, "overloaded", error.what()};
    case ServeError::Kind::DoesNotFit: {
      ApiError refusal(kDoesNotFit, "insufficient_memory", error.what(), "model");
      refusal.needed_bytes = error.needed_bytes;
      refusal.available_bytes = error.available_bytes;
      return refusal;
    }
    case ServeError::Kind::Failed:
      break;
  }
  return {500, "server_error", error.what()};
}

const char* anthropic_type(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 503:
      return "overloaded_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

ApiError::ApiError(int http_status, std::string error_code, const std::string& message, std::string field)
    : Error("{}", message), status(http_status), code(std::move(error_code)), param(std::move(field)) {}

ApiError ApiError::overflow(int64_t prompt_tokens, int64_t context) {
  ApiError error(400, kOverflowCode,
                 format_text("This model's maximum context length is {} tokens. However, your messages resulted in {} "
                             "tokens.",
                             context, prompt_tokens),
                 "messages");
  error.prompt_tokens = prompt_tokens;
  error.context = context;
  return error;
}

bool ApiError::is_overflow() const { return code == kOverflowCode; }

ApiError current_error() {
  try {
    throw;
  } catch (const ApiError& error) {
    return error;
  } catch (const ServeError& error) {
    return translate(error);
  } catch (const InputError& error) {
    return {400, "invalid_request", error.what()};
  } catch (const std::bad_alloc&) {
    return {503, "overloaded", "the server is short of memory; try again"};
  } catch (const std::exception& error) {
    return {500, "server_error", error.what()};
  }
}

std::string excerpt(std::string_view text) {
  constexpr size_t kMaxBytes = 80;
  return json_text(std::string(text.substr(0, kMaxBytes)) + (text.size() > kMaxBytes ? "..." : ""));
}

std::string error_body(const ApiError& error, Dialect dialect) {
  Json details = {{"message", error.what()}};
  if (dialect == Dialect::Anthropic) {
    details["type"] = anthropic_type(error.status);
    if (error.is_overflow()) {
      details["message"] =
          format_text("prompt is too long: {} tokens > {} maximum", error.prompt_tokens, error.context);
    }
  } else {
    details["type"] = error.status < 500 ? "invalid_request_error" : "server_error";
    details["param"] = text_or_null(error.param);
    details["code"] = error.code;
  }
  if (error.status == kDoesNotFit) {
    details["needed_bytes"] = error.needed_bytes;
    details["available_bytes"] = error.available_bytes;
  }
  Json body = dialect == Dialect::Anthropic ? Json{{"type", "error"}} : Json::object();
  body["error"] = std::move(details);
  return json_text(body);
}

Response error_response(const ApiError& error, Dialect dialect) {
  Response response{.status = error.status, .body = error_body(error, dialect)};
  if (error.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (error.status == 503) response.headers.emplace_back("Retry-After", "1");
  // Both SDKs would otherwise repeat any request that gets a 5xx.
  if (error.status == kDoesNotFit) response.headers.emplace_back("x-should-retry", "false");
  return response;
}

}  // namespace ferrule::server
