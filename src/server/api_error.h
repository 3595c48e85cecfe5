#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/error.h"
#include "core/json.h"
#include "server/http/http.h"

namespace ferrule::server {

// Clients take "max_tokens", "token limit", "context window" and "context length" for signs of an overflow, so no other
// error may use those words.
class ApiError : public Error {
 public:
  static constexpr int kClientLeft = 499;

  ApiError(int http_status, std::string error_code, const std::string& message, std::string field = {});
  static ApiError overflow(int64_t prompt_tokens, int64_t context);

  bool is_overflow() const;

  int status;
  std::string code;
  std::string param;
  int64_t prompt_tokens = 0;
  int64_t context = 0;
  size_t needed_bytes = 0;
  size_t available_bytes = 0;
};

// The exception that is being handled, as a client should see it.
ApiError current_error();

// A client's text in a message or the log: quoted, escaped and short.
std::string excerpt(std::string_view text);

enum class Dialect : uint8_t { OpenAi, Anthropic };

std::string error_body(const ApiError& error, Dialect dialect);
Response error_response(const ApiError& error, Dialect dialect);

}  // namespace ferrule::server
