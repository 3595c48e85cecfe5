// POST /v1/embeddings.
#include <openssl/evp.h>

#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

#include "server/api_error.h"
#include "server/http/http_limits.h"
#include "server/prompt_ids.h"
#include "server/routes.h"

namespace ferrule::server {
namespace {

using Vector = std::vector<float>;

std::vector<Vector> collect(Ticket& ticket, size_t count, Request& request) {
  std::vector<Vector> vectors(count);
  while (count > 0) {
    request.check_wanted();
    for (Update& update : ticket.next(kPatience)) {
      if (!update.ending) continue;
      vectors.at(update.request) = std::move(update.embedding);
      --count;
    }
  }
  return vectors;
}

void shorten(Vector& vector, size_t dimensions) {
  if (dimensions > vector.size()) {
    throw ApiError(400, "invalid_request", format_text("'dimensions' may be at most {}", vector.size()), "dimensions");
  }
  vector.resize(dimensions);
  const double length = std::sqrt(std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0));
  for (float& value : vector) value = length > 0 ? static_cast<float>(value / length) : 0;
}

std::string base64_text(const Vector& vector) {
  static_assert(std::endian::native == std::endian::little);
  const size_t bytes = vector.size() * sizeof(float);
  std::string text((bytes + 2) / 3 * 4, '\0');
  EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()), reinterpret_cast<const unsigned char*>(vector.data()),
                  static_cast<int>(bytes));
  return '"' + text + '"';
}

// As floats they need half the digits that Json's doubles would print.
std::string list_text(const Vector& vector) {
  std::string text = "[";
  for (const float value : vector) {
    if (!std::isfinite(value)) throw Error("the model's embedding is not finite; serve it with --dtype float32");
    text += format_text("{}{}", text.size() > 1 ? "," : "", value);
  }
  return text + ']';
}

}  // namespace

Step embeddings(const Query& query) {
  const Fields& body = query.body;
  Service& service = query.service;
  const auto model = query.model();
  const bool in_base64 = body.one_of("encoding_format", {"float", "base64"}) == "base64";
  const auto dimensions = body.integer("dimensions", 1);
  body.refuse_unsupported({"truncate_prompt_tokens"});
  std::vector<Order> orders;
  int64_t tokens = 0;
  for (Prompt& prompt : read_prompts(service.pool, *model, body, "input", kMaxEmbeddingInputs)) {
    tokens += std::ssize(prompt);
    orders.push_back({.request = {.prompt = std::move(prompt), .embed = true}});
  }
  return [=, &service, orders = std::move(orders), name = query.name_of(*model)](Request& request) mutable {
    const size_t count = orders.size();
    std::vector<Vector> vectors = collect(*service.pool.submit(*model, std::move(orders)), count, request);
    service.metrics.count_tokens(model->id, tokens, 0, 0);
    std::string text = format_text(R"({{"object":"list","model":{},"data":[)", json_text(name));
    for (size_t index = 0; index < count; ++index) {
      Vector& vector = vectors[index];
      if (dimensions) shorten(vector, *dimensions);
      text += format_text(R"({}{{"object":"embedding","index":{},"embedding":{}}})", index > 0 ? "," : "", index,
                          in_base64 ? base64_text(vector) : list_text(vector));
    }
    text += format_text(R"(],"usage":{{"prompt_tokens":{0},"total_tokens":{0}}}}})", tokens);
    return Response{.body = std::move(text)};
  };
}

}  // namespace ferrule::server
