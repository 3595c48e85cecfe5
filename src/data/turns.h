#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "text/chat/encoder.h"

namespace ferrule::data {

// Renders the trained turns of a prepared conversation, one after the other. A turn's prompt is what generation would
// be given, and its answer is all that the template writes for the message after that, end-of-turn marks included.
//
// To render each prompt whole takes time quadratic in the turns. So in a long conversation only the messages since the
// last turn are rendered, after the opening ones, and the text that this adds is checked against a whole rendering of a
// later prompt. Where the template rewrites or numbers its turns the check fails, and the prompt is rendered whole.
class TurnRenderer {
 public:
  // Both must outlive it.
  TurnRenderer(const ChatEncoder& chat, const Conversation& prepared);

  // Goes on to the assistant's message `turn`. Throws InputError if the template rejects or leaves out anything.
  void advance(size_t turn);

  // The prompt, then the answer.
  std::string_view text() const { return text_; }
  size_t prompt_size() const { return prompt_size_; }
  // How much of the prompt is the same as the text before this turn.
  size_t unchanged() const { return unchanged_; }
  // Ends the answer with a stop token that the template did not write.
  void append(std::string_view stop) { text_ += stop; }
  // What the template writes after this turn's content once another message follows.
  std::string sequel() const;

 private:
  // The opening messages, then those from `begin` to `end`.
  Conversation excerpt(size_t begin, size_t end) const;
  void render_whole(size_t turn);
  bool render_recent(size_t turn);
  void renew_reference(size_t turn);

  const ChatEncoder& chat_;
  const Conversation& conversation_;
  size_t opening_ = 0;  // the messages before the first answer to a question
  size_t turn_ = 0;
  std::string text_;
  size_t prompt_size_ = 0;
  size_t unchanged_ = 0;
  Repairs repairs_;

  size_t reference_turn_ = 0;
  ChatPrompt reference_;
  bool follows_reference_ = false;  // the present prompt is known to be a start of it
};

}  // namespace ferrule::data
