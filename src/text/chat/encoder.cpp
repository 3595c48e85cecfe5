#include "text/chat/encoder.h"

#include <utility>

#include "text/chat/end_mark.h"

namespace ferrule {

ChatEncoder::ChatEncoder(std::shared_ptr<const Tokenizer> tokenizer, ChatTemplate chat_template,
                         std::span<const int32_t> stop_ids, bool /*allow_special_tokens*/)
    : tokenizer_(std::move(tokenizer)),
      template_(std::move(chat_template)),
      end_mark_(text::find_end_mark(template_, *tokenizer_, stop_ids)) {}

}  // namespace ferrule
