#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/apis/response_store.h"
#include "server/chat.h"

namespace ferrule::server {

// A model sees only functions with plain names. This is how the client declared one.
struct DeclaredTool {
  std::string name;
  std::string space;
  bool is_custom = false;  // it takes free text, which the model gives as the argument `input`
};

struct ResponsesInput {
  Chat chat;
  std::map<std::string, DeclaredTool> tools;
  std::optional<StoredResponse> turn;                 // if it is to be stored; without its id and output
  std::vector<std::shared_ptr<const Json>> recalled;  // stored items, into which `chat` may point
};

ResponsesInput read_responses_input(const Fields& body, const ServedModel& model, ResponseStore& store);

}  // namespace ferrule::server
