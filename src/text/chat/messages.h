#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"
#include "text/chat/fields.h"

// Reads messages in the shapes that files have them: OpenAI's present and older ones, Anthropic's blocks, and
// ShareGPT's turns.
namespace ferrule::text {

// system, user, assistant or tool, from any of their usual names. Throws InputError for another, since some templates
// skip a role that they do not know.
std::string standard_role(std::string_view spelling);

// Whether it has a role, and so is no other kind of object.
bool is_message(const Json& value);

// Whether a tool's content is a value to be shown as JSON, and neither text nor a list of parts.
bool is_json_result(const Json& content);

// Appends a list of messages, or one. The assistant's are marked as trained, unless their weight is 0. `tools` tells a
// null argument from a table's padding. Throws InputError that names the message and `key`.
void read_messages(const Json& value, std::string_view key, const Json& tools, const NumberSpellings& spellings,
                   std::vector<ChatMessage>& messages);

}  // namespace ferrule::text
