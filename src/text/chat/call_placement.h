#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/json.h"
#include "text/chat/conversation.h"
#include "text/reply/markup.h"

// What Ferrule writes around calls itself, where a family's templates do not write it as the model does.
namespace ferrule::text {

// A preamble is the text that a model writes before its calls. Gemma 4's templates move it behind the results and then
// close the turn. Harmony's print it as analysis, or reject it beside reasoning. So the template gets the message
// without it, and with a mark before the name of the first call, which tells where the preamble goes.
class Preambles {
 public:
  explicit Preambles(const Markup& markup) : markup_(markup) {}

  // Does nothing to a message without both text and calls, or in a format whose templates need no help.
  void take(const ChatMessage& message, Json& for_template);
  std::string put_back(std::string rendering) const;

 private:
  const Markup& markup_;
  std::vector<std::string_view> texts_;  // views into the messages
};

// The calls in LFM2's format, for those of its templates that print only a message's content.
std::string python_calls(const std::vector<ToolCall>& calls, const Markup& markup);

}  // namespace ferrule::text
