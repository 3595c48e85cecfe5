#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "text/chat/renderer.h"
#include "text/tokenizer.h"

namespace ferrule::text {

// What a template puts around the turns.
struct TurnMarks {
  // The token that closes an answer, such as <|im_end|>. Empty if it is closed with plain text, or not at all.
  std::optional<int32_t> end_mark;
  std::string closing;       // all that follows the text of a conversation's last answer
  std::vector<int32_t> ids;  // of a whole short conversation

  static TurnMarks find(const Renderer& renderer, const Tokenizer& tokenizer, std::span<const int32_t> stop_ids);
};

}  // namespace ferrule::text
