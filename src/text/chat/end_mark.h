#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace ferrule::text {

// The token with which a template closes an answer, such as <|im_end|>. Empty if it closes one with plain text, or not
// at all.
std::optional<int32_t> find_end_mark(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                     std::span<const int32_t> stop_ids);

}  // namespace ferrule::text
