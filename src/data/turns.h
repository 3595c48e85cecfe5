#pragma once

#include <cstddef>
#include <string>

#include "core/json.h"
#include "data/layouts.h"
#include "text/chat_template.h"

namespace ferrule::data {

// Renders the assistant's message `turn` of a request. The prompt is what generation would be given, and the answer
// is all that the template writes for the message after that, its end-of-turn marks included.
Exchange render_turn(const ChatTemplate& chat_template, const Json& request, size_t turn);

// What the template writes after that message's content once another message follows.
std::string render_sequel(const ChatTemplate& chat_template, const Json& request, size_t turn);

}  // namespace ferrule::data
