#pragma once

#include <functional>
#include <string>

#include "server/chat.h"
#include "server/fields.h"
#include "server/service.h"

namespace ferrule::server {

struct Query {
  Service& service;
  const Fields& body;
  const std::string& id;  // from the path
  // Waits for its acceptance, and meanwhile lets other large bodies be parsed.
  std::function<void(Ticket& ticket)> await;

  // The one that the body's `model` names.
  std::shared_ptr<const ServedModel> model() const { return service.pool.find(body.text_or("model")); }
  // As the client knows it.
  std::string name_of(const ServedModel& served) const { return body.text_or("model", served.id); }
  bool streams() const { return body.flag("stream").value_or(false); }
};

inline Response json_response(const Json& body, int status = 200) {
  return {.status = status, .body = json_text(body)};
}

inline Step at_once(Response response) {
  return [response = std::move(response)](Request&) mutable { return std::move(response); };
}

Step chat_completions(const Query& query);
Chat read_openai_chat(const Fields& body, const ServedModel& model);
Step completions(const Query& query);
Step responses(const Query& query);
Step messages(const Query& query);
Step count_tokens(const Query& query);
Step embeddings(const Query& query);
Step tokenize(const Query& query);
Step detokenize(const Query& query);

Step list_models(const Query& query);
Step show_model(const Query& query);
Step models_status(const Query& query);
Step load_model(const Query& query);
Step unload_model(const Query& query);
Step load_adapter(const Query& query);
Step change_settings(const Query& query);
Step download_model(const Query& query);
Step health(const Query& query);
Step server_status(const Query& query);
Step metrics(const Query& query);

}  // namespace ferrule::server
