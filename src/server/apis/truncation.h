#pragma once

#include <cstdint>

#include "server/routes.h"

namespace ferrule::server {

// Drops the fewest of the oldest messages so that the prompt leaves room for an answer: `max_tokens`, or a quarter of
// the context if that is less. The opening system messages and the last turn stay, and a result stays with its call.
void truncate_to_fit(const Query& query, const ServedModel& model, Chat& chat, int64_t max_tokens);

}  // namespace ferrule::server
