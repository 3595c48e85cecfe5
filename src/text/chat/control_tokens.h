#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "core/json.h"
#include "text/added_tokens.h"
#include "text/tokenizer.h"

namespace ferrule::text {

// Escapes the tokens that steer a model where a message spells them, so that they are encoded as text. Otherwise a
// user could close their turn and speak as the system, and an answer about <|im_end|> would teach a stop there.
class ControlTokens {
 public:
  // Escapes none.
  ControlTokens() = default;
  // The tokenizer's special tokens, and `further` ones, which a template may use although they are not marked so.
  ControlTokens(const Tokenizer& tokenizer, std::span<const int32_t> further);

  // The result is for Tokenizer::Encoding::escaped. An answer keeps the markers of reasoning and calls, which are the
  // model's own to write.
  std::string escape(std::string_view text, bool is_answer) const;
  // All its keys and strings.
  Json escape_json(const Json& value) const;

 private:
  AddedTokenFinder all_;
  AddedTokenFinder in_answers_;
};

}  // namespace ferrule::text
