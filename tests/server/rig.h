#pragma once

#include <gmock/gmock.h>

#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "server/client.h"
#include "server/http/http_server.h"
#include "server/scripted_pool.h"

namespace ferrule::testing {

constexpr const char* kChat = "/v1/chat/completions";
constexpr const char* kCompletions = "/v1/completions";
constexpr const char* kResponses = "/v1/responses";
constexpr const char* kMessages = "/v1/messages";
constexpr std::array kChatRoutes = {kChat, kResponses, kMessages};

// Any API's answer, or its stream added up.
struct Answer {
  std::string reasoning;
  std::string content;
  std::vector<std::pair<std::string, std::string>> calls;  // names and arguments
  std::string ending;                                      // in the API's words
  Json usage;
  Json error;
};

Json json(std::string_view text);
// A request that the route takes, with the user saying "Hi" unless `fields` say otherwise.
Json request_for(std::string_view route, std::string_view fields = "{}", bool stream = false);
// Of a stream, without "[DONE]". Throws if one's name is not its type.
std::vector<Json> events_of(const std::string& body);
// Throws if it is not well formed.
Answer read_answer(std::string_view route, const HttpReply& reply);

class ServerTest : public ::testing::Test {
 protected:
  // Starts the server with the options as they are now.
  int port();
  HttpReply get(std::string_view path, std::string_view headers = {});
  HttpReply post(std::string_view path, const Json& body, std::string_view headers = {});
  Answer ask(std::string_view route, std::string_view fields = "{}", bool stream = false);
  std::string prompt_of(std::string_view route, std::string_view fields);

  ScriptedPool pool_;
  server::HttpOptions options_{.port = 0};
  std::optional<server::HttpServer> server_;
};

}  // namespace ferrule::testing
