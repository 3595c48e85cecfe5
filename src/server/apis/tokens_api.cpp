// POST /tokenize and /detokenize, with vLLM's fields.
#include <nlohmann/json.hpp>

#include "server/prompt.h"
#include "server/prompt_ids.h"
#include "server/routes.h"

namespace ferrule::server {

Step tokenize(const Query& query) {
  const Fields& body = query.body;
  const auto model = query.model();
  const Prompt ids = body.has("messages") ? chat_tokens(*model, read_openai_chat(body, *model))
                                          : model->tokenizer->encode(body.text("prompt"),
                                                                     body.flag("add_special_tokens").value_or(true));
  std::string list;  // as a Json, millions of ids would take four times the room
  for (const int32_t id : ids) list += (list.empty() ? "" : ",") + std::to_string(id);
  return at_once({.body = format_text(R"({{"count":{},"max_model_len":{},"tokens":[{}]}})", ids.size(),
                                      context_of(query.service.pool, *model), list)});
}

Step detokenize(const Query& query) {
  const auto model = query.model();
  const Prompt ids = query.body.token_ids("tokens", query.body.required("tokens"), model->vocab_size);
  return at_once(json_response({{"prompt", model->tokenizer->decode(ids)}}));
}

}  // namespace ferrule::server
