// The routes that list and manage models, and report on the server.
#include <fmt/chrono.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <utility>

#include "server/api_error.h"
#include "server/routes.h"

namespace ferrule::server {
namespace {

// With the fields of both OpenAI's and Anthropic's lists.
Json model_json(const std::string& name, const Json& status) {
  const std::chrono::sys_seconds created{std::chrono::seconds(status.at("created").get<int64_t>())};
  const Json& context = status.at("context");
  return {{"id", name},
          {"object", "model"},
          {"created", status.at("created")},
          {"owned_by", "ferrule"},
          {"parent", status.at("base")},
          {"context_length", context},
          {"max_model_len", context},
          {"type", "model"},
          {"display_name", name},
          {"created_at", format_text("{:%FT%TZ}", created)},
          {"lifecycle", "active"},
          {"max_input_tokens", context}};
}

// One for each name that a request may give.
Json all_models(const ModelPool& pool) {
  const Json status = pool.status();
  Json list = Json::array();
  for (const Json& model : status.at("models")) {
    const auto id = model.at("id").get<std::string>();
    list.push_back(model_json(id, model));
    for (const Json& alias : model.at("aliases")) list.push_back(model_json(alias.get<std::string>(), model));
    for (const Json& profile : model.at("profiles"))
      list.push_back(model_json(id + ':' + profile.get<std::string>(), model));
  }
  return list;
}

Response outcome(const std::string& id, const char* state, int status = 200) {
  return json_response({{"id", id}, {"status", state}}, status);
}

}  // namespace

Step list_models(const Query& query) {
  Json list = all_models(query.service.pool);
  Json page = {{"object", "list"}, {"has_more", false}};
  page["first_id"] = list.empty() ? Json() : list.front().at("id");
  page["last_id"] = list.empty() ? Json() : list.back().at("id");
  page["data"] = std::move(list);
  return at_once(json_response(page));
}

Step show_model(const Query& query) {
  for (const Json& model : all_models(query.service.pool)) {
    if (model.at("id") == query.id) return at_once(json_response(model));
  }
  throw ApiError(404, "model_not_found", format_text("there is no model {}; /v1/models lists them", excerpt(query.id)),
                 "model");
}

Step models_status(const Query& query) {
  const Json status = query.service.pool.status();
  return at_once(json_response({{"models", status.at("models")}, {"memory", status.at("memory")}}));
}

Step load_model(const Query& query) {
  return [&pool = query.service.pool, id = query.id](Request& request) {
    const auto ticket = pool.load(id);
    while (!ticket->await_acceptance(kPatience)) request.check_wanted();
    return outcome(id, "loaded");
  };
}

Step unload_model(const Query& query) {
  return [&pool = query.service.pool, id = query.id](Request&) {
    return outcome(id, pool.unload(id) ? "unloaded" : "unloading");
  };
}

Step load_adapter(const Query& query) {
  const Fields& body = query.body;
  query.service.pool.add_adapter(body.text("lora_name"), body.text("lora_path"), body.text_or("base_model_name"));
  return at_once(outcome(body.text("lora_name"), "added"));
}

Step change_settings(const Query& query) {
  const Json settings = query.service.pool.change_settings(query.id, query.body.json());
  return at_once(json_response({{"id", query.id}, {"settings", settings}}));
}

Step download_model(const Query& query) {
  query.service.pool.download(query.body.text("repo_id"));
  return at_once(outcome(query.body.text("repo_id"), "downloading", 202));
}

Step health(const Query& query) {
  if (query.service.pool.ready()) return at_once({.body = R"({"status":"healthy"})"});
  return at_once({.status = 503, .body = R"({"status":"loading"})", .headers = {{"Retry-After", "1"}}});
}

Step server_status(const Query& query) { return at_once(json_response(query.service.pool.status())); }

Step metrics(const Query& query) {
  return at_once({.content_type = "text/plain; version=0.0.4; charset=utf-8",
                  .body = query.service.metrics.text(query.service.pool.status())});
}

}  // namespace ferrule::server
