#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace ferrule {

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // JSON

  bool operator==(const ToolCall&) const = default;
};

struct ChatMessage {
  std::string role;  // system, user, assistant or tool
  std::string content;
  std::string reasoning;
  std::vector<ToolCall> calls;
  std::string call_id;  // that a tool's result answers
  std::string name;
  std::string extras;    // a JSON object of further fields for the template, or empty
  bool trained = false;  // only in a data set
  size_t number = 0;     // its place in the conversation as it was given, from 1; set by ChatEncoder::prepare()

  bool operator==(const ChatMessage&) const = default;
};

// What a data set's record, a request and a chat in the terminal all come down to.
struct Conversation {
  std::vector<ChatMessage> messages;
  std::shared_ptr<const Json> tools;      // a list in the layout of OpenAI's chat completions; null for none
  std::shared_ptr<const Json> variables;  // an object of further variables for the template; null for none
};

// Adds text to a message's content or reasoning, on a line of its own. Text parts are joined so.
void append_line(std::string& text, std::string_view line);

// Always an object. A model may write broken arguments, and to refuse them in the history would end the conversation
// for good, so such text becomes the one argument "arguments".
Json parse_arguments(std::string_view text);

}  // namespace ferrule
