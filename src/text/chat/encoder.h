#pragma once

#include <memory>
#include <optional>
#include <span>

#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace ferrule {

// The one step from a conversation to tokens. Several threads may use one at once.
class ChatEncoder {
 public:
  ChatEncoder(std::shared_ptr<const Tokenizer> tokenizer, ChatTemplate chat_template, std::span<const int32_t> stop_ids,
              bool allow_special_tokens);

  const ChatTemplate& chat_template() const { return template_; }
  std::optional<int32_t> end_mark() const { return end_mark_; }

 private:
  std::shared_ptr<const Tokenizer> tokenizer_;
  ChatTemplate template_;
  std::optional<int32_t> end_mark_;
};

}  // namespace ferrule
