#pragma once

#include <string>
#include <vector>

#include "core/json.h"
#include "server/chat.h"
#include "text/chat/encoder.h"
#include "workers/model_pool.h"

namespace ferrule::server {

// In the layout of OpenAI's chat completions, which templates expect.
Json tools_json(const std::vector<Tool>& tools);

// It takes the chat's messages, and leaves the rest.
ChatPrompt render_prompt(const ServedModel& model, Chat& chat, std::shared_ptr<const Json> tools);
// Tokenizes the whole prompt, even past the context length.
Prompt chat_tokens(const ServedModel& model, Chat chat);

}  // namespace ferrule::server
