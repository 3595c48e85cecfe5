#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/control_tokens.h"
#include "text/chat/conversation.h"
#include "text/chat/end_mark.h"
#include "text/chat/renderer.h"
#include "text/tokenizer.h"

namespace ferrule {

// How a conversation was reshaped so that the template shows all of it. See text/chat/repairs.h.
struct Repairs {
  enum class Tools : uint8_t { AsGiven, Described, SpelledOut };

  Tools tools = Tools::AsGiven;
  bool late_instructions = false;
  bool opening_instructions = false;
  bool alternate = false;

  bool operator==(const Repairs&) const = default;
};

struct ChatPrompt {
  std::string text;  // escaped, so only ChatEncoder::encode() may tokenize it
  ReplyShape shape;
  Repairs repairs;

  // Makes the model answer at once, where the template lets it reason whatever it is told. `may_call` if it has tools.
  void skip_reasoning(bool may_call);
};

// The one step from a conversation to tokens, for training, `infer`, the library and the server. Several threads may
// use one at once.
class ChatEncoder {
 public:
  ChatEncoder(std::shared_ptr<const Tokenizer> tokenizer, ChatTemplate chat_template, std::span<const int32_t> stop_ids,
              bool allow_special_tokens);

  // prepare(), then render().
  ChatPrompt prompt(Conversation conversation, bool add_generation_prompt = true) const;

  // Escapes control tokens, and makes the changes that this template needs in every conversation. The first messages of
  // the result are what the first messages alone would give, so training prepares a record once for all its turns.
  Conversation prepare(Conversation conversation) const;
  // Renders a prepared conversation with the fewest further repairs under which every message, call and tool shows.
  // Throws InputError that names what cannot, or with the template's own complaint.
  ChatPrompt render(const Conversation& prepared, bool add_generation_prompt) const;
  // Renders with these repairs and no check. Training does so for a prompt together with its answer.
  std::string render_with(const Conversation& prepared, const Repairs& repairs, bool add_generation_prompt) const;
  // Throws InputError unless that would show all of the last message.
  void check_answer(const Conversation& prepared, const Repairs& repairs) const;

  // The first `limit` tokens of a rendering.
  std::vector<int32_t> encode(std::string_view text, size_t limit = SIZE_MAX) const;
  const text::ControlTokens& control_tokens() const { return control_tokens_; }

  const ChatTemplate& chat_template() const { return renderer_.chat_template(); }
  std::optional<int32_t> end_mark() const { return marks_.end_mark; }
  const text::TurnMarks& turn_marks() const { return marks_; }

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
  text::Renderer renderer_;
  text::TurnMarks marks_;
  text::ControlTokens control_tokens_;
  bool allow_special_tokens_;
};

}  // namespace ferrule
